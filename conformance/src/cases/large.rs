//! The full tier's own cases: offsets past 2^31, batches past 65,535 and buffers past 4 GiB.

use polygemm::{BatchedGemm, Call, Gemm, MatMut, MatRef, OpId, bf16};

use super::{Suite, dense::LAYOUTS};
use crate::{Fault, Session, check::require};

pub(super) fn add(suite: &mut Suite) {
    far_apart(suite);
    many(suite);
    suite.scenario("large/an output of 4.3 GB".into(), OpId::BATCHED_GEMM, 1 << 34, 4_330_000_000, large_output);
    suite.scenario("large/an operand past 4 GiB of a buffer".into(), OpId::GEMM, 1 << 32, 4 << 30, large_buffer);
}

/// Small operands whose elements are more than 2^31 apart. Only the pages near the elements are touched.
fn far_apart(suite: &mut Suite) {
    const FAR: usize = 1 << 30;
    suite.describe("large", format!("gemm batch=3 a=stride{FAR}"));
    for (types, shape) in [
        ("bf16", "m=136 n=136 k=136"),
        ("bf16", "m=8 n=8 k=8"),
        ("f32", "m=72 n=72 k=72"),
        ("i8:i32", "m=8 n=136 k=136"),
    ] {
        for operand in ["a=aligned", "b=t,aligned", "out=aligned"] {
            let far = |tag: String| LAYOUTS[0].replace(operand, &format!("{operand},{tag}"));
            suite.describe("large", format!("gemm type={types} batch=3 {shape} {}", far(format!("stride{FAR}"))));
            let lines = if operand.starts_with('b') { "n=" } else { "m=" };
            let lines: usize =
                shape.split(' ').find_map(|size| size.strip_prefix(lines)?.parse().ok()).expect("it is there");
            suite.describe(
                "large",
                format!(
                    "gemm type={types} {shape} {}",
                    far(format!("ld{}", (2 * FAR / (lines - 2)).next_multiple_of(16)))
                ),
            );
        }
    }
    suite.describe("large", format!("gemm type=bf16 batch=3 m=72 n=72 k=72 {} input=aligned,stride{FAR}", LAYOUTS[0]));
    suite.describe("large", format!("gemm type=f16 batch=3 m=72 n=72 k=72 left=out,stride{FAR} right=out"));
    suite.describe("large", format!("gemm type=bf16 batch=3 m=67 n=69 k=75 a=stride{}", FAR + 1));
    for layout in [
        format!("batch=3 b=aligned,stride{FAR} out=aligned"),
        format!("batch=3 b=t,aligned out=t,aligned,stride{FAR}"),
        format!("b=ld{} out=aligned", FAR / 64),
        format!("b=aligned out=ld{}", FAR / 64),
        format!("b=aligned out=aligned a=stride{}", FAR / 4),
    ] {
        for n in [8, 136] {
            suite.describe("large", format!("bsr type=bf16 block=64 m=192 k=192 n={n} keep=100 {layout}"));
        }
    }
    suite.describe("large", format!("lookup sets=3 n=999 tags=ld{} misses", FAR / 4));
    suite.describe("large", format!("lookup type=i32 sets=9 n=5 keys=skip{}", FAR / 2));
}

/// More matrices, rows, columns or keys than an axis of a launch grid takes.
fn many(suite: &mut Suite) {
    for text in [
        "gemm batch=65537 m=2 n=1 k=1",
        "gemm batch=65537 m=8 n=8 k=8",
        "gemm type=bf16 batch=65537 m=8 n=8 k=8 b=t",
        "gemm type=f16 batch=257x257 m=3 n=8 k=8 b=sameinner",
        "gemm type=bf16 lists batch=65537 m=2 n=8 k=8",
        "gemm m=262144 n=64 k=256 b=t",
        "gemm type=bf16 m=7200000 n=16 k=12 data=ones",
        "gemm type=bf16 m=2 n=8400000 k=8 b=t",
        "gemm type=bf16:f32 m=8 n=8 k=1100000 b=t",
        "gemm type=i8:i32 m=8 n=8 k=140000 b=t data=extremes",
        "gemm type=bf16 m=4096 n=4096 k=4096 b=t",
        "gemm type=f16 m=4095 n=4097 k=4099",
        "gemm m=2047 n=2049 k=4100 data=normal",
        "gemm type=bf16 m=16 n=50257 k=768 b=t",
        "bsr block=1 m=70001 k=8 n=8",
        "bsr type=bf16 block=16 m=1048592 k=32 n=8 keep=20",
        "bsr type=bf16 block=16 m=16 k=32 n=1 batch=65537 b=pad1 out=pad1",
        "bsr type=f16 block=16 m=16 k=16 n=1050000",
        "bsr type=bf16 block=64 m=3072 k=3072 n=4104 keep=30 b=t out=t",
        "bsr type=bf16 block=16 m=32 k=1048592 n=8 keep=90",
        "lookup sets=1000003 n=17000000 misses",
        "lookup type=i32 sets=16777259 ways=1 n=1000000",
    ] {
        suite.describe("large", text);
    }
}

fn large_output(session: &Session<'_>) -> Result<(), Fault> {
    const COUNT: usize = 8209;
    const SIDE: usize = 512;
    let (stream, value) = (session.stream, |matrix: usize| bf16::from_f32((matrix % 7 + 1) as f32));
    let a = stream.upload(&(0..COUNT * SIDE).map(|index| value(index / SIDE)).collect::<Vec<_>>())?;
    let b = stream.upload(&vec![bf16::ONE; COUNT * SIDE])?;
    let mut out = stream.zeros::<bf16>(COUNT * SIDE * SIDE).map_err(Fault::from_allocating)?;
    let views = (MatRef::new(&a, [COUNT, SIDE, 1])?, MatRef::new(&b, [COUNT, 1, SIDE])?);
    BatchedGemm::strided(views.0, views.1, MatMut::new(&mut out, [COUNT, SIDE, SIDE])?)
        .run(stream)
        .map_err(Fault::from_planning)?;
    // An offset that wraps leaves a late matrix unwritten, and spoils an early one.
    let mut found = vec![bf16::ZERO; SIDE * SIDE];
    for matrix in (0..20).chain((20..8190).step_by(97)).chain(4095..4098).chain(8190..COUNT) {
        stream.read(&out, matrix * SIDE * SIDE, &mut found)?;
        let wrong = found.iter().position(|&found| found != value(matrix)).unwrap_or_default();
        require!(
            found[wrong] == value(matrix),
            "out[{matrix}, {}, {}] is {}, expected {}",
            wrong / SIDE,
            wrong % SIDE,
            found[wrong],
            value(matrix)
        );
    }
    Ok(())
}

fn large_buffer(session: &Session<'_>) -> Result<(), Fault> {
    const END: usize = (1 << 30) + 16;
    let stream = session.stream;
    let mut a = stream.zeros::<f32>(END).map_err(Fault::from_allocating)?;
    stream.write(&mut a, END - 4, &[1.0, 2.0, 3.0, 4.0])?;
    let (b, mut out) = (stream.upload(&[5.0f32, 6.0, 7.0, 8.0])?, stream.zeros::<f32>(4)?);
    let a_view = MatRef::strided(&a, END - 4, [2, 2], [2, 1])?;
    Gemm::new(a_view, MatRef::new(&b, [2, 2])?, MatMut::new(&mut out, [2, 2])?)
        .run(stream)
        .map_err(Fault::from_planning)?;
    let (found, mut start) = (stream.download(&out)?, [1.0; 16]);
    require!(found == [19.0, 22.0, 43.0, 50.0], "the result is {found:?}, expected [19, 22, 43, 50]");
    stream.read(&a, 0, &mut start)?;
    require!(start == [0.0; 16], "a write past 4 GiB landed at the start of the buffer");
    Ok(())
}
