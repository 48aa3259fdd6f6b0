//! Buffers, streams, events, graphs and plans.

use std::{fmt::Debug, thread};

use polygemm::{Bsr, BsrAddmm, Buffer, Call, Device, Error, Gemm, Graph, MatMut, MatRef, OpId, Result, Stream};

use super::Suite;
use crate::{Fault, Session, check::require};

type Verdict = Result<(), Fault>;

pub(super) fn add(suite: &mut Suite) {
    let mut add = |name, body: fn(&Session<'_>) -> Verdict| {
        suite.scenario(format!("runtime/{name}"), OpId::GEMM, 1 << 18, 0, body)
    };
    add("buffers keep what is written, copied and filled", buffers);
    add("pinned buffers wait for the device", pinned);
    add("a read on another stream waits for a write", read_after_write);
    add("a write on another stream waits for a read", write_after_read);
    add("a buffer that is dropped lives until its last use", early_drop);
    add("events order streams and tell the time", events);
    add("a native stream can be imported", imported);
    add("a plan serves other operands, and a new layout gets a new kernel", plans);
    add("a sparse matrix takes new values", new_values);
    add("a graph reads its buffers at each replay, and keeps them", replays);
    add("graphs replay at once, and after a larger call", graphs_and_workspace);
    add("a capture refuses what it cannot record", refused_capture);
    let (side, rounds) = if suite.full { (256, 200) } else { (96, 20) };
    let name = format!("runtime/8 threads multiply {side} x {side} matrices {rounds} times");
    suite.scenario(name, OpId::GEMM, 8 * rounds * (side as u64).pow(3), 0, move |session| {
        concurrent(session, side, rounds)
    });
}

/// Fails unless every element is `expected`.
fn all<T: PartialEq + Debug>(what: &str, found: &[T], expected: T) -> Verdict {
    let wrong = found.iter().position(|found| *found != expected);
    wrong.map_or(Ok(()), |at| {
        Err(Fault::Wrong(format!("{what}: element {at} is {:?}, expected {expected:?}", found[at])))
    })
}

/// Keeps a stream busy for a while, so that work which should wait for it shows if it does not.
struct Delay(Buffer<u8>, Buffer<u8>);

impl Delay {
    fn new(stream: &Stream) -> Result<Self> {
        Ok(Self(stream.pinned(4 << 20)?, stream.zeros(4 << 20)?))
    }

    fn hold(&mut self, stream: &Stream) -> Result<()> {
        (0..8).try_for_each(|_| stream.copy(&self.0, 0..self.0.len(), &mut self.1, 0))
    }
}

/// The operands of an f32 product whose A and B each hold one value.
struct Uniform {
    a: Buffer<f32>,
    b: Buffer<f32>,
    out: Buffer<f32>,
    shape: [usize; 3],
}

impl Uniform {
    /// Each element of the product is `value * k`.
    fn new(stream: &Stream, shape @ [m, n, k]: [usize; 3], value: f32) -> Result<Self> {
        Ok(Self {
            a: stream.upload(&vec![value; m * k])?,
            b: stream.upload(&vec![1.0; k * n])?,
            out: stream.zeros(m * n)?,
            shape,
        })
    }

    fn gemm(&mut self) -> Result<Gemm<'_>> {
        let [m, n, k] = self.shape;
        Ok(Gemm::new(MatRef::new(&self.a, [m, k])?, MatRef::new(&self.b, [k, n])?, MatMut::new(&mut self.out, [m, n])?))
    }

    fn run(&mut self, stream: &Stream) -> Verdict {
        self.gemm()?.run(stream).map_err(Fault::from_planning)
    }

    fn expect(&self, stream: &Stream, what: &str, expected: f32) -> Verdict {
        all(what, &stream.download(&self.out)?, expected)
    }
}

fn buffers(session: &Session<'_>) -> Verdict {
    let stream = session.stream;
    for len in [0, 1, 3, 255, 4097, (1 << 20) + 5] {
        let mut model: Vec<_> = (0..len).map(|index| (index % 251) as u8).collect();
        let (mut buffer, mut other) = (stream.upload(&model)?, stream.zeros::<u8>(len + 2)?);
        require!(buffer.as_ptr().addr().is_multiple_of(64), "a buffer of {len} bytes is at {:?}", buffer.as_ptr());
        all("new zeros", &stream.download(&other)?, 0)?;
        model[len / 3..len / 2].fill(7);
        stream.write(&mut buffer, len / 3, &model[len / 3..len / 2])?;
        stream.fill(&mut other, 0xab)?;
        stream.copy(&buffer, 0..len, &mut other, 1)?;
        require!(
            stream.download(&other)? == [&[0xab], &model[..], &[0xab]].concat(),
            "{len} bytes changed on their way"
        );
        let mut part = vec![0; len / 2];
        stream.read(&buffer, len / 4, &mut part)?;
        require!(part == model[len / 4..][..len / 2], "a read from the middle of {len} bytes is wrong");
    }
    Ok(())
}

fn pinned(session: &Session<'_>) -> Verdict {
    let (stream, len) = (session.stream, 1000);
    let (mut source, mut target, mut delay) =
        (stream.pinned::<u32>(len)?, stream.pinned::<u32>(len)?, Delay::new(stream)?);
    all("new pinned memory", target.host()?, 0)?;
    let mut between = stream.zeros(len)?;
    source.host_mut()?.fill(5);
    delay.hold(stream)?;
    stream.copy(&source, 0..len, &mut between, 0)?;
    source.host_mut()?.fill(6);
    delay.hold(stream)?;
    stream.copy(&between, 0..len, &mut target, 0)?;
    all("a copy through the device", target.host()?, 5)
}

fn read_after_write(session: &Session<'_>) -> Verdict {
    let (first, second) = (session.stream, &session.stream.device().new_stream()?);
    let (mut product, mut delay) = (Uniform::new(first, [24, 40, 32], 1.0)?, Delay::new(first)?);
    product.run(first)?;
    // Each stream in turn writes A late, and the other multiplies by it.
    for (value, writer, reader) in [(2.0, first, second), (3.0, second, first), (4.0, first, second)] {
        let source = writer.upload(&vec![value; product.a.len()])?;
        delay.hold(writer)?;
        writer.copy(&source, 0..source.len(), &mut product.a, 0)?;
        product.run(reader)?;
        product.expect(reader, "a product of what another stream wrote", value * 32.0)?;
    }
    Ok(())
}

fn write_after_read(session: &Session<'_>) -> Verdict {
    let (first, second) = (session.stream, &session.stream.device().new_stream()?);
    for (reader, writer) in [(first, second), (second, first)] {
        let (mut product, mut delay) = (Uniform::new(first, [24, 40, 32], 1.0)?, Delay::new(reader)?);
        product.gemm()?.plan(reader).map_err(Fault::from_planning)?;
        delay.hold(reader)?;
        product.run(reader)?;
        writer.fill(&mut product.a, 0)?;
        writer.synchronize()?;
        product.expect(reader, "a product of what another stream then overwrote", 32.0)?;
    }
    Ok(())
}

fn early_drop(session: &Session<'_>) -> Verdict {
    let (home, other, len) = (session.stream, session.stream.device().new_stream()?, 1 << 16);
    let (source, mut target, mut delay) = (home.upload(&vec![9u8; len])?, other.zeros::<u8>(len)?, Delay::new(&other)?);
    delay.hold(&other)?;
    other.copy(&source, 0..len, &mut target, 0)?;
    drop((source, other));
    // These are likely to get the memory that was just freed.
    let _reused = [home.zeros::<u8>(len)?, home.zeros::<u8>(len)?];
    home.synchronize()?;
    all("a copy whose source and stream were dropped", &home.download(&target)?, 9)
}

fn events(session: &Session<'_>) -> Verdict {
    let (first, second, len) = (session.stream, session.stream.device().new_stream()?, 4096);
    let (mut delay, start, mut written) = (Delay::new(first)?, first.record()?, first.record()?);
    let (between, target) = (first.zeros::<u8>(len)?, second.zeros::<u8>(len)?);
    for value in [1u8, 2] {
        let source = first.upload(&vec![value; len])?;
        delay.hold(first)?;
        // SAFETY: the buffers have that length and outlive the download, and the event orders the two copies.
        unsafe {
            first.copy_raw(source.as_ptr(), between.as_ptr(), len)?;
            written.record(first)?;
            second.wait(&written)?;
            second.copy_raw(between.as_ptr(), target.as_ptr(), len)?;
        }
        all("a copy that waited for an event", &second.download(&target)?, value)?;
        written.synchronize()?;
        require!(written.is_done()? && start.is_done()?, "an event that was waited for is not done");
    }
    let time = written.since(&start)?;
    require!(!time.is_zero() && time.as_secs() < 3600, "copies of 64 MB took {time:?} between two events");
    Ok(())
}

fn imported(session: &Session<'_>) -> Verdict {
    let stream = session.stream;
    // SAFETY: the stream is this device's, and outlives everything below.
    let alias = unsafe { stream.device().import_stream(stream.native()) }.map_err(Fault::from_planning)?;
    require!(alias.native() == stream.native(), "an imported stream has another native handle");
    let mut product = Uniform::new(&alias, [8, 8, 2056], 1.0)?;
    product.run(&alias)?;
    product.expect(stream, "a product on an imported stream", 2056.0)?;
    drop((product, alias));
    let mut product = Uniform::new(stream, [8, 8, 2056], 2.0)?;
    product.run(stream)?;
    product.expect(stream, "a product after its stream's import was dropped", 4112.0)
}

fn plans(session: &Session<'_>) -> Verdict {
    let stream = session.stream;
    let (mut first, mut second) = (Uniform::new(stream, [64; 3], 1.0)?, Uniform::new(stream, [64; 3], 2.0)?);
    let plan = first.gemm()?.plan(stream).map_err(Fault::from_planning)?;
    require!(plan.explain().contains(plan.kernel()), "the explanation {plan} does not name the kernel");
    drop(first);
    second.gemm()?.alpha(3.0).run_plan(&plan, stream)?;
    second.expect(stream, "a plan on other operands", 384.0)?;

    // What is remembered of one call must not serve a later one that differs only in a stride or its alignment.
    for (offset, stride) in [(0, 64), (0, 65), (1, 64), (0, 64)] {
        let element = |index: usize| if index >= offset && (index - offset) % stride < 64 { 1.0 } else { f32::NAN };
        let a = stream.upload(&(0..64 * 66).map(element).collect::<Vec<_>>())?;
        let (a, b) = (MatRef::strided(&a, offset, [64, 64], [stride as isize, 1])?, MatRef::new(&second.b, [64, 64])?);
        stream.fill(&mut second.out, 0xff)?;
        let mut call = Gemm::new(a, b, MatMut::new(&mut second.out, [64, 64])?);
        let fits = call.run_plan(&plan, stream).is_ok();
        require!(
            fits == ((offset, stride) == (0, 64)),
            "a plan for a packed A answered {fits} for offset {offset}, stride {stride}"
        );
        call.run(stream)?;
        second.expect(stream, &format!("A at offset {offset} with stride {stride}"), 64.0)?;
    }
    Ok(())
}

fn new_values(session: &Session<'_>) -> Verdict {
    let stream = session.stream;
    let dense: Vec<_> = (0..32 * 48).map(|index| f32::from(index % 48 / 16 != index / 48 / 16)).collect();
    let mut bsr = Bsr::from_dense(stream, [32, 48], [16, 16], &dense)?;
    require!(bsr.pattern().col() == [1, 2, 0, 2] && bsr.to_dense(stream)? == dense, "{bsr:?} is not the dense matrix");
    let (x, mut out) = (stream.upload(&[1.0f32; 48 * 9])?, stream.zeros::<f32>(32 * 9)?);
    for value in [1.0, 3.0] {
        bsr.set_values(stream, &[value; 4 * 16 * 16])?;
        BsrAddmm::new(&bsr, MatRef::new(&x, [48, 9])?, MatMut::new(&mut out, [32, 9])?)
            .run(stream)
            .map_err(Fault::from_planning)?;
        all("a product after new values", &stream.download(&out)?, 32.0 * value)?;
    }
    Ok(())
}

/// A graph that adds the product to its output.
fn accumulating(device: &Device, product: &mut Uniform) -> Result<Graph> {
    device.capture(|stream| product.gemm()?.accumulate(1.0).run(stream))
}

fn replays(session: &Session<'_>) -> Verdict {
    session.require_graphs()?;
    let (stream, device) = (session.stream, session.stream.device());
    // No other case has this shape, so the capture is also the problem's first call.
    let mut product = Uniform::new(stream, [19, 23, 29], 1.0)?;
    let graph = accumulating(device, &mut product)?;
    product.expect(stream, "the output after the capture", 0.0)?;
    graph.launch(stream)?;
    stream.write(&mut product.a, 0, &[2.0; 19 * 29])?;
    let Uniform { out, .. } = { product };
    let _reused = [stream.zeros::<f32>(19 * 29)?, stream.zeros::<f32>(29 * 23)?];
    let other = device.new_stream()?;
    graph.launch(&other).and(graph.launch(stream)).and(graph.launch(&other))?;
    drop((graph, other));
    all("four replays", &stream.download(&out)?, 29.0 * 7.0)
}

fn graphs_and_workspace(session: &Session<'_>) -> Verdict {
    session.require_graphs()?;
    let (stream, device) = (session.stream, session.stream.device());
    let (mut lanes, mut delay) = (Vec::new(), Delay::new(stream)?);
    for value in [1.0, 2.0] {
        // A long sum with a small output is what kernels split, through their workspace.
        let (mut product, own) = (Uniform::new(stream, [8, 8, 2051], value)?, device.new_stream()?);
        product.run(&own)?;
        lanes.push((accumulating(device, &mut product)?, product, own, value));
    }
    let mut larger = Uniform::new(stream, [24, 24, 2051], 3.0)?;
    lanes.iter().try_for_each(|(_, _, own, _)| larger.run(own))?;
    delay.hold(stream)?;
    let start = stream.record()?;
    lanes.iter().try_for_each(|(_, _, own, _)| own.wait(&start))?;
    for _ in 0..8 {
        lanes.iter().try_for_each(|(graph, _, own, _)| graph.launch(own))?;
    }
    larger.expect(stream, "the larger call", 3.0 * 2051.0)?;
    lanes
        .iter()
        .try_for_each(|(_, product, own, value)| product.expect(own, "a call and eight replays", 9.0 * 2051.0 * value))
}

fn refused_capture(session: &Session<'_>) -> Verdict {
    session.require_graphs()?;
    let (stream, device) = (session.stream, session.stream.device());
    let mut product = Uniform::new(stream, [8; 3], 1.0)?;
    type Work<'a> = &'a dyn Fn(&Stream) -> Result<()>;
    let works: [Work<'_>; 3] = [&|stream| stream.zeros::<u8>(8).map(drop), &Stream::synchronize, &|stream| {
        stream.download(&product.a).map(drop)
    }];
    for work in works {
        let refusal = device.capture(work).err();
        require!(
            matches!(refusal, Some(Error::Invalid { operand: "stream", .. })),
            "a capture that must be refused gave {refusal:?}"
        );
    }
    accumulating(device, &mut product)?.launch(stream)?;
    product.expect(stream, "a graph after refused ones", 8.0)
}

fn concurrent(session: &Session<'_>, side: usize, rounds: u64) -> Verdict {
    let device = session.stream.device();
    let caller = |value: f32| {
        let stream = device.new_stream()?;
        let mut product = Uniform::new(&stream, [side; 3], value)?;
        (0..rounds).try_for_each(|_| {
            stream.fill(&mut product.out, 0xff)?;
            product.run(&stream)?;
            product.expect(&stream, "a product among concurrent ones", side as f32 * value)
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (1..=8u8).map(|value| scope.spawn(move || caller(value.into()))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a panic ends the worker"))
    })
}
