//! Memory, streams, events and foreign objects.

use std::{
    thread,
    time::{Duration, Instant},
};

use polygemm::{Buffer, Call, DType, Device, Element, Error, Gemm, Handle, MatMut, MatRef, Result, Stream};

use crate::{NARROW, PLAIN, WIDE, stream};

const A: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
const A_SQUARED: [f32; 4] = [7.0, 10.0, 15.0, 22.0];

fn square<T: Element, V>(stream: &Stream, a: MatRef<'_, V>) -> Result<Buffer<T>> {
    let mut out = stream.zeros(4)?;
    Gemm::new(a, a, MatMut::new(&mut out, [2, 2])?).run(stream)?;
    Ok(out)
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn an_allocation_may_pass_4_gib_but_not_the_device() -> Result<()> {
    let (stream, far) = (stream(WIDE), (1 << 30) + 12);
    // SAFETY: only the elements that are written are read.
    let mut buffer = unsafe { stream.uninitialized::<f32>(far + 4) }?;
    stream.write(&mut buffer, far, &A)?;
    assert_eq!(
        stream.download(&square::<f32, _>(&stream, MatRef::strided(&buffer, far, [2, 2], [2, 1])?)?)?,
        A_SQUARED
    );

    // A second one fits only once the first, whose free is queued, has gone.
    drop(buffer);
    // SAFETY: nothing is read.
    let (again, huge) = unsafe { (stream.uninitialized::<f32>(far), stream.uninitialized::<u8>(9 << 30)) };
    again?;
    assert!(matches!(huge, Err(Error::OutOfMemory(text)) if text.contains("the device has 8589934592")));
    Ok(())
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn f64_is_unsupported_where_the_device_lacks_it() -> Result<()> {
    let run = |stream: Stream| {
        let a = stream.upload(&A.map(f64::from))?;
        stream.download(&square::<f64, _>(&stream, MatRef::new(&a, [2, 2])?)?)
    };
    assert_eq!(run(stream(WIDE))?, A_SQUARED.map(f64::from));
    assert!(matches!(run(stream(NARROW)), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn a_wait_holds_after_its_event_has_moved_on_and_gone() -> Result<()> {
    let (first, second) = (stream(PLAIN), stream(PLAIN));
    let (mut buffer, mut seen) = (first.upload(&[0u8; 4])?, [0; 4]);
    first.fill(&mut buffer, 1)?;
    let mut event = first.record()?;
    second.wait(&event)?;
    event.record(&second)?;
    drop(event);
    // SAFETY: the buffer has four bytes, and the wait puts the read after the fill.
    unsafe { second.read_raw(buffer.as_ptr(), &mut seen) }?;
    assert_eq!(seen, [1; 4]);
    Ok(())
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn events_tell_the_time_in_seconds() -> Result<()> {
    let (stream, pause, outside) = (stream(PLAIN), Duration::from_millis(20), Instant::now());
    let start = stream.record()?;
    start.synchronize()?;
    thread::sleep(pause);
    // These need more than one pool.
    let events = (0..200).map(|_| stream.record()).collect::<Result<Vec<_>>>()?;
    let measured = events[199].since(&start)?;
    assert!((pause..outside.elapsed()).contains(&measured), "{measured:?}");
    Ok(())
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn threads_share_a_kernel_and_a_stream() {
    let shared = stream(WIDE);
    let work = |stream: Stream, scale: f32| {
        let a = stream.upload(&A.map(|value| value * scale))?;
        for out in (0..50).map(|_| square::<f32, _>(&stream, MatRef::new(&a, [2, 2])?)).collect::<Result<Vec<_>>>()? {
            assert_eq!(stream.download(&out)?, A_SQUARED.map(|value| value * scale * scale));
        }
        Ok::<_, Error>(())
    };
    thread::scope(|scope| {
        for scale in 1..=6u8 {
            let stream = if scale % 2 == 0 { shared.clone() } else { stream(WIDE) };
            scope.spawn(move || work(stream, scale.into()).unwrap());
        }
    });
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn a_guest_works_in_the_context_list_and_memory_of_another() -> Result<()> {
    let owner = stream(WIDE);
    let (a, out) = (owner.upload(&A)?, owner.zeros::<f32>(4)?);
    // SAFETY: the owner's objects outlive the guest, and all work goes to the one list.
    unsafe {
        let guest = Device::from_native("level-zero", WIDE, owner.device().native_context())?;
        assert!(guest.import_stream(Handle::NULL).is_err());
        let view = MatRef::from_raw(&guest, DType::F32, a.as_ptr().cast(), [2, 2], [2, 1])?;
        let to = MatMut::from_raw(&guest, DType::F32, out.as_ptr().cast(), [2, 2], [2, 1])?;
        // The guest closes with this still queued, and must not take its kernel away from under it.
        Gemm::new(view, view, to).run(&guest.import_stream(owner.native())?)?;
    }
    assert_eq!(owner.download(&out)?, A_SQUARED);
    Ok(())
}
