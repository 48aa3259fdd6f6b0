//! The operands of a cache's steps, and judging their results.

use std::cell::RefCell;

use polygemm::{Call, DType, Dyn, Error, Result, View};

use super::CacheCheck;
use crate::{
    Fault, Session,
    check::{plan, require},
    number::{Format, decode, integer},
    tensor::{CANARY, Tensor},
};

/// Makes a case's operands and runs its calls.
pub(super) struct Stage<'a> {
    pub(super) check: &'a CacheCheck,
    pub(super) session: &'a Session<'a>,
    pub(super) round: usize,
    /// The kernels that have taken a step, the latest last.
    pub(super) ran: RefCell<Vec<String>>,
}

impl Stage<'_> {
    /// A vector, between elements that would be valid keys.
    pub(super) fn integers(&self, name: &'static str, values: &[i64]) -> Result<Tensor, Fault> {
        let layout = self.check.vectors.vector(self.check.key_type, values.len())?;
        Tensor::new(self.session, name, layout, (0, false), &|index| values[index[3]] as u64)
    }

    pub(super) fn vector_out(&self, name: &'static str, dtype: DType, len: usize) -> Result<Tensor, Fault> {
        Tensor::new(self.session, name, self.check.vectors.vector(dtype, len)?, (CANARY, false), &|_| CANARY)
    }

    pub(super) fn matrix(
        &self,
        name: &'static str,
        dtype: DType,
        [rows, cols]: [usize; 2],
        bits: impl Fn(usize, usize) -> u64,
    ) -> Result<Tensor, Fault> {
        let layout = self.check.matrices.of(dtype, [1, 1, rows, cols])?;
        Tensor::new(self.session, name, layout, (CANARY, self.round % 2 == 1), &|[.., row, col]| bits(row, col))
    }

    pub(super) fn view<const WRITE: bool>(&self, tensor: &Tensor) -> Result<View<'_, Dyn, WRITE>> {
        // SAFETY: the tensor is on this device, and is freed in the order of the stream.
        unsafe { tensor.layout.view(self.session.stream.device(), tensor.first()) }
    }

    /// Runs a call on the one of its kernels whose turn it is, which answers for any fault until the next step.
    pub(super) fn run(&self, mut call: impl Call) -> Result<(), Fault> {
        let (stream, kernels) = (self.session.stream, call.candidates(self.session.stream)?);
        // Some steps come in the same round of every case, so the round alone would always pick the same kernel.
        let turn = usize::from(self.check.seed as u16) + self.round;
        let kernel = turn.checked_rem(kernels.len()).map(|turn| &*kernels[turn]);
        self.session.step(kernel);
        let Some(kernel) = kernel else { return Ok(call.run(stream)?) };
        self.ran.borrow_mut().push(kernel.into());
        Ok(call.run_plan(&plan(&call, stream, kernel)?, stream)?)
    }

    /// Runs a call that only shows what the latest step has done, and so leaves a wrong result to that step.
    pub(super) fn inspect(&self, call: impl Call) -> Result<(), Fault> {
        let culprit = self.ran.borrow().last().cloned();
        self.run(call)?;
        if let Some(culprit) = culprit {
            self.session.step(Some(&culprit));
            self.ran.borrow_mut().push(culprit);
        }
        Ok(())
    }

    /// Counts every kernel that took a step as having passed.
    pub(super) fn finish(&self) {
        let mut kernels = self.ran.take();
        kernels.sort_unstable();
        kernels.dedup();
        kernels.iter().for_each(|kernel| self.session.reached(kernel));
    }

    /// Requires that each kernel of a call refuses its one bad element. Gives the number of kernels.
    pub(super) fn refuse(&self, mut call: impl Call, name: &str, place: usize) -> Result<u64, Fault> {
        let kernels = call.candidates(self.session.stream)?;
        require!(!kernels.is_empty(), "no kernel serves the call with a bad element of `{name}`");
        for kernel in &kernels {
            self.session.step(Some(kernel));
            self.refuse_on(kernel, &mut call, name, place)?;
        }
        Ok(kernels.len() as u64)
    }

    /// Requires that the bad element is reported, by the time that the stream has been waited for.
    pub(super) fn refuse_on(&self, kernel: &str, call: &mut impl Call, name: &str, place: usize) -> Result<(), Fault> {
        let stream = self.session.stream;
        let at_once = call.run_plan(&plan(call, stream, kernel)?, stream);
        require!(at_once.is_err() || !stream.device().has_host_memory(), "a bad element of `{name}` was not refused");
        let error = at_once.and_then(|()| stream.synchronize());
        require!(
            matches!(error, Err(Error::Index { operand, position, .. }) if operand == name && position == place),
            "`{name}[{place}]` is out of range, but the call gave {error:?}"
        );
        Ok(())
    }

    pub(super) fn expect_integers(&self, out: &Tensor, expected: &[i64]) -> Result<(), Fault> {
        out.check_output(&out.download(self.session.stream)?, &mut |[.., row, col], bits| {
            let pair = [integer(out.layout.dtype, bits), expected[row * out.layout.shape[3] + col]];
            (pair[0] != pair[1]).then(|| pair.map(|number| number.to_string()))
        })
    }

    /// `slack` is a share of the expected value.
    pub(super) fn expect_rows(
        &self,
        out: &Tensor,
        slack: f64,
        expected: impl Fn(usize, usize) -> f64,
    ) -> Result<(), Fault> {
        let dtype = out.layout.dtype;
        out.check_output(&out.download(self.session.stream)?, &mut |[.., row, col], bits| {
            let [found, expected] = [decode(dtype, bits), Format::of(dtype).round(expected(row, col))];
            let is_right = found == expected || (found - expected).abs() <= slack * expected.abs();
            (!is_right).then(|| [found.to_string(), expected.to_string()])
        })
    }
}
