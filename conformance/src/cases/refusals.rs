//! Bad input. Each call must give a typed error that names the cause, leave the output alone, and harm no later call.

use polygemm::{
    Activation, BatchedGemm, BsrAddmm, BsrPattern, Buffer, CacheLookup, Call, DType, Gemm, MatList, MatListMut, MatMut,
    MatRef, OpId, Result, Status, Stream,
};

use super::Suite;
use crate::{Fault, Session, check::require};

const BYTES: usize = 4096;
const F32: DType = DType::F32;

/// Two buffers to make views of, which may overlap as foreign ones can.
struct Operands<'a> {
    stream: &'a Stream,
    source: Buffer<u8>,
    target: Buffer<u8>,
}

/// The strides of a packed array.
fn packed(shape: &[usize]) -> Vec<isize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect()
}

impl Operands<'_> {
    /// A packed view of the source.
    fn read(&self, dtype: DType, shape: &[usize]) -> Result<MatRef<'_>> {
        MatRef::typed(dtype, &self.source, 0, shape, packed(shape))
    }

    /// A view of the target, from an f32's offset.
    fn write_at(&self, dtype: DType, offset: usize, shape: &[usize], strides: &[isize]) -> Result<MatMut<'_>> {
        let first = self.target.as_ptr().wrapping_add(4 * offset).cast();
        // SAFETY: every view that is accepted lies inside the target, which outlives it.
        unsafe { MatMut::from_raw(self.stream.device(), dtype, first, shape, strides) }
    }

    /// A packed view of the target.
    fn write(&self, dtype: DType, shape: &[usize]) -> Result<MatMut<'_>> {
        self.write_at(dtype, 0, shape, &packed(shape))
    }

    /// A 2 x 2 f32 matrix in the target.
    fn square_at(&self, offset: usize) -> Result<MatMut<'_>> {
        self.write_at(F32, offset, &[2, 2], &[2, 1])
    }

    /// A product of 2 x 2 matrices.
    fn gemm(&self, dtype: DType, out: DType) -> Result<Gemm<'_>> {
        Ok(Gemm::new(self.read(dtype, &[2, 2])?, self.read(dtype, &[2, 2])?, self.write(out, &[2, 2])?))
    }

    /// Runs a batched f32 product of these shapes.
    fn shapes(&self, [a, b, out]: [&[usize]; 3]) -> Result<()> {
        BatchedGemm::strided(self.read(F32, a)?, self.read(F32, b)?, self.write(F32, out)?).run(self.stream)
    }

    /// Runs a product of lists of 2 x 2 matrices: so many in the source, and those at these offsets of the target.
    fn lists(&self, count: usize, a_in_target: Option<usize>, out: &[usize]) -> Result<()> {
        let square = self.read(F32, &[2, 2])?;
        let a = a_in_target.map_or(Ok(square), |offset| self.square_at(offset).map(MatMut::into_ref))?;
        let (a, b) = (MatList::new(self.stream, vec![a; count])?, MatList::new(self.stream, vec![square; count])?);
        let mut out = MatListMut::new(
            self.stream,
            out.iter().map(|&offset| self.square_at(offset)).collect::<Result<Vec<_>>>()?,
        )?;
        BatchedGemm::lists(&a, &b, &mut out).run(self.stream)
    }

    /// Runs a 4 x 4 matrix of 2 x 2 blocks, with these indices and shapes of the values and of B.
    fn bsr(&self, crow: &[i64], col: &[i64], [values, dense]: [&[usize]; 2]) -> Result<()> {
        let pattern = BsrPattern::new(self.stream.device(), [4, 4], [2, 2], crow, col)?;
        BsrAddmm::from_parts(&pattern, self.read(F32, values)?, self.read(F32, dense)?, self.write(F32, &[4, 1])?)
            .run(self.stream)
    }

    fn indices(&self, crow: &[i64], col: &[i64]) -> Result<()> {
        self.bsr(crow, col, [&[2, 2, 2], &[4, 1]])
    }

    /// A lookup of three keys.
    fn lookup(&self, keys: DType, tags: &[usize], results: usize) -> Result<CacheLookup<'_>> {
        Ok(CacheLookup::new(self.read(keys, &[3])?, self.read(DType::I64, tags)?, self.write(DType::I32, &[results])?))
    }
}

/// A bad call: its name, the kind of error, what the message must hold, and the call.
type Refusal = (&'static str, Status, &'static [&'static str], fn(&Operands<'_>) -> Result<()>);

#[rustfmt::skip]
const PRODUCTS: &[Refusal] = &[
    ("inner sizes differ", Status::Shape, &["`b`", "[4, 5]", "[3, 5]"], |o| o.shapes([&[2, 3], &[4, 5], &[2, 5]])),
    ("a wrong output shape", Status::Shape, &["`out`", "[5, 2]", "[2, 5]"], |o| o.shapes([&[2, 3], &[3, 5], &[5, 2]])),
    ("batches differ", Status::Shape, &["`a`", "[3, 2, 2]"], |o| o.shapes([&[3, 2, 2], &[2, 2], &[4, 2, 2]])),
    ("a batch into one matrix", Status::Shape, &["`b`"], |o| o.shapes([&[2, 2], &[3, 2, 2], &[2, 2]])),
    ("an empty output with wrong inner sizes", Status::Shape, &["`b`"], |o| o.shapes([&[0, 3], &[4, 5], &[0, 5]])),
    ("five axes", Status::Invalid, &["4 axes"], |o| o.read(F32, &[1; 5]).map(drop)),
    ("a view past its buffer", Status::Invalid, &["1024 elements"], |o| o.read(F32, &[5, 205]).map(drop)),
    ("a view before its buffer", Status::Invalid, &["leaves"], |o| MatRef::typed(F32, &o.source, 1, [2, 2], [-2, 1]).map(drop)),
    ("a size that overflows", Status::Invalid, &["overflows"], |o| MatRef::typed(F32, &o.source, 0, [1 << 40; 2], [0; 2]).map(drop)),
    ("a stride that overflows", Status::Invalid, &["overflows"], |o| o.write_at(F32, 0, &[3, 1], &[isize::MIN, 1]).map(drop)),
    ("a misaligned pointer", Status::Invalid, &["aligned f64"], |o| o.write_at(DType::F64, 1, &[1], &[1]).map(drop)),
    ("operands of two types", Status::Type, &["`b`", "f16", "f32"], |o| {
        Gemm::new(o.read(F32, &[2, 2])?, o.read(DType::F16, &[2, 2])?, o.write(F32, &[2, 2])?).run(o.stream)
    }),
    ("a wrong output type", Status::Type, &["`out`", "bf16", "f16 or f32"], |o| o.gemm(DType::F16, DType::Bf16)?.run(o.stream)),
    ("a product of i32", Status::Type, &["`a`", "i32"], |o| o.gemm(DType::I32, DType::I32)?.run(o.stream)),
    ("a wrong input type", Status::Type, &["`input`"], |o| o.gemm(F32, F32)?.input(1.0, o.read(DType::F16, &[2])?).run(o.stream)),
    ("a wrong input shape", Status::Shape, &["`input`", "3"], |o| o.gemm(F32, F32)?.input(1.0, o.read(F32, &[3])?).run(o.stream)),
    ("too many scales", Status::Shape, &["`left_alpha`", "3"], |o| o.gemm(F32, F32)?.left_alpha(o.read(F32, &[3])?).run(o.stream)),
    ("a wrong scale type", Status::Type, &["`right_alpha`"], |o| {
        o.gemm(F32, F32)?.right_alpha(o.read(DType::F64, &[2])?).run(o.stream)
    }),
    ("scales for i32", Status::Invalid, &["`left_alpha`"], |o| {
        o.gemm(DType::I8, DType::I32)?.left_alpha(o.read(F32, &[2])?).run(o.stream)
    }),
    ("a fraction for i32", Status::Invalid, &["`alpha`", "0.5"], |o| o.gemm(DType::I8, DType::I32)?.alpha(0.5).run(o.stream)),
    ("NaN for i32", Status::Invalid, &["`beta`", "NaN"], |o| o.gemm(DType::I8, DType::I32)?.accumulate(f64::NAN).run(o.stream)),
    ("GELU for i32", Status::Invalid, &["gelu"], |o| o.gemm(DType::I8, DType::I32)?.activation(Activation::Gelu).run(o.stream)),
    ("a zero stride in the output", Status::Overlap, &["itself"], |o| o.write_at(F32, 0, &[2, 2, 2], &[0, 2, 1]).map(drop)),
    ("output rows that overlap", Status::Overlap, &["itself", "[2, 1]"], |o| o.write_at(F32, 0, &[2, 3], &[2, 1]).map(drop)),
    ("an output over A", Status::Overlap, &["`out`", "`a`"], |o| {
        Gemm::new(o.square_at(3)?.into_ref(), o.read(F32, &[2, 2])?, o.square_at(0)?).run(o.stream)
    }),
    ("an output that is B", Status::Overlap, &["`out`", "`b`"], |o| {
        Gemm::new(o.read(F32, &[2, 2])?, o.square_at(0)?.into_ref(), o.square_at(0)?).run(o.stream)
    }),
    ("an input that is the output transposed", Status::Overlap, &["`input`"], |o| {
        o.gemm(F32, F32)?.input(1.0, o.square_at(0)?.into_ref().transposed()).run(o.stream)
    }),
    ("a bias inside the output", Status::Overlap, &["`input`"], |o| o.gemm(F32, F32)?.input(1.0, o.write(F32, &[2])?.into_ref()).run(o.stream)),
    ("scales inside the output", Status::Overlap, &["`left_alpha`"], |o| o.gemm(F32, F32)?.left_alpha(o.write(F32, &[2])?.into_ref()).run(o.stream)),
    ("lists of two lengths", Status::Invalid, &["3 entries", "2"], |o| o.lists(3, None, &[0, 4])),
    ("a list of outputs that overlap", Status::Overlap, &["entries"], |o| o.lists(3, None, &[0, 8, 3])),
    ("a list of outputs over A", Status::Overlap, &["`a`", "entry 1"], |o| o.lists(2, Some(10), &[0, 8])),
    ("a list of two shapes", Status::Invalid, &["[2, 3]"], |o| MatList::new(o.stream, [o.read(F32, &[2, 2])?, o.read(F32, &[2, 3])?]).map(drop)),
    ("an unknown kernel", Status::Unsupported, &["no-such-kernel"], |o| o.gemm(F32, F32)?.plan_kernel(o.stream, "no-such-kernel").map(drop)),
    ("the plan of another problem", Status::Invalid, &["`plan`"], |o| {
        let empty = Gemm::new(o.read(F32, &[0, 2])?, o.read(F32, &[2, 2])?, o.write(F32, &[0, 2])?).plan(o.stream)?;
        o.gemm(F32, F32)?.run_plan(&empty, o.stream)
    }),
];

#[rustfmt::skip]
const OTHERS: &[Refusal] = &[
    ("a column past the matrix", Status::Index, &["`col[1]` is 2"], |o| o.indices(&[0, 0, 2], &[0, 2])),
    ("a negative column", Status::Index, &["`col[1]` is -1"], |o| o.indices(&[0, 0, 2], &[0, -1])),
    ("a column past 32 bits", Status::Index, &["`col[0]` is 4294967296"], |o| o.indices(&[0, 0, 2], &[1 << 32, 1])),
    ("row starts that fall", Status::Index, &["`crow[2]` is 1"], |o| o.indices(&[0, 2, 1], &[0, 1])),
    ("row starts past the blocks", Status::Index, &["`crow[2]` is 3"], |o| o.indices(&[0, 0, 3], &[0, 1])),
    ("row starts from 1", Status::Index, &["`crow[0]` is 1"], |o| o.indices(&[1, 1, 2], &[0, 1])),
    ("too few row starts", Status::Shape, &["`crow`"], |o| o.indices(&[0, 2], &[0, 1])),
    ("too few values", Status::Shape, &["`values`"], |o| o.bsr(&[0, 0, 2], &[0, 1], [&[1, 2, 2], &[4, 1]])),
    ("a dense operand that is too short", Status::Shape, &["`dense`"], |o| o.bsr(&[0, 0, 2], &[0, 1], [&[2, 2, 2], &[3, 1]])),
    ("blocks that do not fit", Status::Invalid, &["[4, 5]"], |o| BsrPattern::new(o.stream.device(), [4, 5], [2, 2], &[0; 3], &[]).map(drop)),
    ("empty blocks", Status::Invalid, &["[0, 2]"], |o| BsrPattern::new(o.stream.device(), [0, 4], [0, 2], &[0], &[]).map(drop)),
    ("keys of f32", Status::Type, &["`keys`", "f32"], |o| o.lookup(F32, &[2, 4], 3)?.run(o.stream)),
    ("too few results", Status::Shape, &["`out`"], |o| o.lookup(DType::I64, &[2, 4], 2)?.run(o.stream)),
    ("129 ways", Status::Invalid, &["`tags`", "129"], |o| o.lookup(DType::I64, &[1, 129], 3)?.run(o.stream)),
    ("no ways", Status::Invalid, &["`tags`"], |o| o.lookup(DType::I64, &[2, 0], 3)?.run(o.stream)),
    ("no sets", Status::Invalid, &["`tags`"], |o| o.lookup(DType::I64, &[0, 4], 3)?.run(o.stream)),
    ("2^31 ways in all", Status::Invalid, &["`tags`", "16777216"], |o| {
        let tags = MatRef::typed(DType::I64, &o.source, 0, [1 << 24, 128], [0, 1])?;
        CacheLookup::new(o.read(DType::I64, &[3])?, tags, o.write(DType::I32, &[3])?).run(o.stream)
    }),
    ("a counter inside the results", Status::Overlap, &["`misses`"], |o| {
        o.lookup(DType::I64, &[2, 4], 3)?.count_misses(o.write(DType::I64, &[1])?).run(o.stream)
    }),
    ("two limits", Status::Shape, &["`limit`"], |o| o.lookup(DType::I64, &[2, 4], 3)?.limit(o.read(DType::I32, &[2])?).run(o.stream)),
    ("an allocation of a petabyte", Status::OutOfMemory, &["1125899906842624"], |o| o.stream.zeros::<u8>(1 << 50).map(drop)),
    ("an allocation that overflows", Status::OutOfMemory, &["overflow"], |o| o.stream.zeros::<f64>(usize::MAX / 4).map(drop)),
    ("a read past a buffer", Status::Invalid, &["4096"], |o| o.stream.read(&o.source, BYTES - 1, &mut [0; 2])),
    ("a read whose end overflows", Status::Invalid, &["4096"], |o| o.stream.read(&o.source, usize::MAX, &mut [0; 2])),
];

pub(super) fn add(suite: &mut Suite) {
    for refusal in PRODUCTS.iter().chain(OTHERS) {
        suite.scenario(format!("refusal/{}", refusal.0), OpId::GEMM, 0, 0, move |session| check(session, refusal));
    }
    suite.scenario("refusal/a slice on a device with its own memory".into(), OpId::GEMM, 0, 0, |session| {
        if session.stream.device().has_host_memory() {
            return Err(Fault::Unsupported("the device takes slices".into()));
        }
        let call = |o: &Operands<'_>| {
            Gemm::new(MatRef::new(&[0.0f32; 4], [2, 2])?.erase(), o.read(F32, &[2, 2])?, o.square_at(0)?).run(o.stream)
        };
        check(session, &("", Status::Device, &["`a`", "the host"], call))
    });
}

fn check(session: &Session<'_>, (_, status, words, call): &Refusal) -> Result<(), Fault> {
    let stream = session.stream;
    let (ones, before) = (1.0f32.to_le_bytes().repeat(BYTES / 4), vec![0x35; BYTES]);
    let operands = Operands { stream, source: stream.upload(&ones)?, target: stream.upload(&before)? };
    let Err(error) = call(&operands) else { return Err(Fault::Wrong("the call was accepted".into())) };
    let message = error.to_string();
    require!(error.status() == *status, "the error is of kind {:?}, expected {status:?}: {message}", error.status());
    require!(words.iter().all(|word| message.contains(word)), "the message does not hold all of {words:?}: {message}");
    require!(stream.download(&operands.target)? == before, "the refused call wrote to its output");

    // Neighbouring column slices of one buffer interleave, but share no element: they are no overlap.
    let (mut left, right) = operands.write(F32, &[2, 4])?.split_cols(2)?;
    let square = operands.read(F32, &[2, 2])?;
    Gemm::new(square, square, left.reborrow()).run(stream).map_err(Fault::from_planning)?;
    Gemm::new(left.into_ref(), square, right).run(stream)?;
    let (found, expected) =
        (stream.download(&operands.target)?, [2.0f32, 2.0, 4.0, 4.0].map(f32::to_le_bytes).concat().repeat(2));
    require!(found[..32] == expected, "the next valid call went wrong");
    Ok(())
}
