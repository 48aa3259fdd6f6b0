//! A product of small integers, whose one right answer any kernel must give.

use polygemm::{BsrAddmm, BsrPattern, Call, DType, Element, Gemm, MatMut, MatRef, Result, Stream, bf16, f16};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub dtype: DType,
    /// m, n and k.
    pub shape: [usize; 3],
    /// The rows and columns of A's blocks, if it is sparse.
    pub block: Option<[usize; 2]>,
    /// For A and B, whether k is the contiguous axis.
    pub k_major: [bool; 2],
    /// Elements from the start of B's buffer to B.
    pub offset: usize,
}

/// Row-major `values` as matrices in memory, with NaN in the padding; and their strides.
fn lay_out<T: Element>(values: &[f32], [rows, cols]: [usize; 2], row_major: bool) -> (Vec<T>, [isize; 3]) {
    let (lines, length) = if row_major { (rows, cols) } else { (cols, rows) };
    let pitch = length.next_multiple_of(8) + 8;
    let [row, col] = if row_major { [pitch, 1] } else { [1, pitch] };
    let size = (lines * pitch).next_multiple_of(32);
    let mut memory = vec![T::from_f64(f64::NAN); values.len() / (rows * cols) * size];
    for (at, value) in values.iter().enumerate() {
        memory[at / (rows * cols) * size + at / cols % rows * row + at % cols * col] = T::from_f64((*value).into());
    }
    (memory, [size, row, col].map(|stride| stride as isize))
}

impl Case {
    /// Whether the named kernel, or else the default, is right; and that kernel's name.
    pub fn run(&self, stream: &Stream, kernel: Option<&str>) -> Result<(bool, String)> {
        if self.dtype == DType::F16 { self.run_as::<f16>(stream, kernel) } else { self.run_as::<bf16>(stream, kernel) }
    }

    fn run_as<T: Element>(&self, stream: &Stream, kernel: Option<&str>) -> Result<(bool, String)> {
        let ([m, n, k], mut random) = (self.shape, fastrand::Rng::with_seed(7));
        let [rows, terms] = self.block.unwrap_or([m, k]);
        // A sparse A has a block row of three unsorted blocks, an empty one and one of a single block.
        let (crow, col) =
            if self.block.is_some() { (vec![0, 3, 3, 4], vec![2u32, 0, 3, 1]) } else { (vec![0, 1], vec![0]) };
        let mut numbers = |count| Vec::from_iter((0..count).map(|_| f32::from(random.i8(-8..=8))));
        let (a, b) = (numbers(col.len() * rows * terms), numbers(k * n));
        let mut expected = vec![0.0; m * n];
        for (i, sums) in expected.chunks_exact_mut(n).enumerate() {
            for block in crow[i / rows] as usize..crow[i / rows + 1] as usize {
                for (term, a) in a[(block * rows + i % rows) * terms..][..terms].iter().enumerate() {
                    let b = &b[(col[block] as usize * terms + term) * n..];
                    sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
                }
            }
        }

        let (a, a_strides) = lay_out::<T>(&a, [rows, terms], self.k_major[0]);
        let (b, b_strides) = lay_out::<T>(&b, [k, n], !self.k_major[1]);
        let (a, b) = (stream.upload(&a)?, stream.upload(&[&b[..self.offset], &b].concat())?);
        let mut out = stream.upload(&vec![f32::NAN; m * n])?;
        let (b, to) = (MatRef::strided(&b, self.offset, [k, n], &b_strides[1..])?, MatMut::new(&mut out, [m, n])?);
        let name = if let Some(block) = self.block {
            let pattern = BsrPattern::new(stream.device(), [m, k], block, &crow, &col)?;
            let values = MatRef::strided(&a, 0, [col.len(), rows, terms], a_strides)?;
            launch(BsrAddmm::from_parts(&pattern, values, b, to), stream, kernel)
        } else {
            launch(Gemm::new(MatRef::strided(&a, 0, [m, k], &a_strides[1..])?, b, to), stream, kernel)
        }?;
        Ok((stream.download(&out)? == expected, name))
    }
}

fn launch(mut call: impl Call, stream: &Stream, kernel: Option<&str>) -> Result<String> {
    let plan = kernel.map_or_else(|| call.plan(stream), |kernel| call.plan_kernel(stream, kernel))?;
    call.run_plan(&plan, stream)?;
    Ok(plan.kernel().into())
}
