//! A product's operands on a device, and the judgement of its result.

use std::sync::Arc;

use polygemm::{BsrPattern, Call, DType, Stream, Weights};

use super::{
    ProductCheck,
    accuracy::Accuracy,
    call::{self, NAMES, PerOperand},
    data::{Indices, Values},
    oracle::{Interval, Oracle},
    spec::{Input, Spec},
};
use crate::{
    Fault, Session,
    layout::Layout,
    number::{decode, encode},
    tensor::{CANARY, NAN, Tensor},
};

enum Truth<'a> {
    Computed(Oracle, Option<Accuracy>),
    /// Every element, in row-major order.
    Recorded(&'a [f64]),
}

/// A product that is ready to be called.
pub(super) struct Staged<'a> {
    spec: &'a Spec,
    pattern: Option<&'a BsrPattern>,
    weights: Option<Weights<'a>>,
    values: Arc<Values>,
    truth: Truth<'a>,
    tensors: PerOperand<Tensor>,
    /// The latest image of the output that was right. Most kernels give the same, and then need no judging.
    accepted: Option<Vec<u8>>,
}

/// The bits of an element of the operand in `slot`. What must not be read is NaN.
fn element(spec: &Spec, indices: &Indices, values: &Values, slot: usize, layout: &Layout, index: [usize; 4]) -> u64 {
    let [outer, inner, row, col] = index;
    let unread = if layout.dtype == DType::I32 { CANARY } else { NAN };
    let value = match (NAMES[slot], spec.sparsity) {
        ("a" | "b", _) if spec.alpha == 0.0 => return unread,
        ("a", None) => values.a.lines[values.row(spec, [outer, inner, row])][col],
        ("a", Some(sparsity)) => {
            let block_row = indices.crow.partition_point(|&start| start <= inner as i64) - 1;
            let [rows, cols] = sparsity.block;
            values.a.lines[block_row * rows + row][(inner - indices.row(block_row).start) * cols + col]
        }
        ("b", _) => values.b.lines[values.column(spec, [outer, inner, col])][row],
        ("left_alpha", _) => values.left.at(layout.number(index)),
        ("right_alpha", _) => values.right.at(layout.number(index)),
        ("out", _) if !matches!(spec.input, Input::Out) => return unread,
        _ if spec.beta == 0.0 => return unread,
        _ => values.input.at(layout.number(index)),
    };
    encode(layout.dtype, value)
}

impl<'a> Staged<'a> {
    /// Puts the operands on the device. Each `copy` of a check with random values has other values.
    pub(super) fn new(
        check: &'a ProductCheck,
        indices: &Indices,
        pattern: Option<&'a BsrPattern>,
        session: &Session<'a>,
        copy: u64,
    ) -> Result<Self, Fault> {
        let spec = &check.spec;
        let (values, truth) = match &check.recorded {
            Some(recorded) => (recorded.values.clone(), Truth::Recorded(&recorded.expected)),
            None => {
                let values = Values::random(spec, indices, spec.seed.wrapping_add(copy + 1));
                let oracle = Oracle::new(spec, indices, &values);
                let accuracy = Accuracy::new(spec, indices, &values, &oracle);
                (values.into(), Truth::Computed(oracle, accuracy))
            }
        };
        let mut tensors = PerOperand::default();
        for (slot, layout) in call::layouts(spec, indices)?.into_iter().enumerate() {
            let Some(layout) = layout else { continue };
            let surroundings = (if NAMES[slot] == "out" { CANARY } else { NAN }, spec.seed.is_multiple_of(5));
            let bits = |index| element(spec, indices, &values, slot, &layout, index);
            tensors[slot] = Some(Tensor::new(session, NAMES[slot], layout, surroundings, &bits)?);
        }
        let (device, b) = (session.stream.device(), tensors[1].as_ref().filter(|_| spec.weights));
        // SAFETY: B is on this device, is never changed, and is dropped after the weights.
        let weights = b.map(|b| Weights::new(device, unsafe { b.layout.view(device, b.first()) }?)).transpose()?;
        Ok(Self { spec, pattern, weights, values, truth, tensors, accepted: None })
    }

    pub(super) fn out(&self) -> &Tensor {
        self.tensors[5].as_ref().expect("every product has an output")
    }

    /// Hands the call to `visit`, which waits for whatever it queues on other streams than the session's.
    pub(super) fn with_call<R>(
        &self,
        stream: &Stream,
        mut visit: impl FnMut(&mut dyn Call) -> Result<R, Fault>,
    ) -> Result<R, Fault> {
        let operands =
            self.tensors.each_ref().map(|tensor| tensor.as_ref().map(|tensor| (tensor.layout, tensor.first())));
        // SAFETY: the tensors are on this device, and are freed in the order of the session's stream.
        unsafe { call::with_call(self.spec, (self.pattern, self.weights.as_ref()), operands, stream, &mut visit) }?
    }

    /// Fails unless an image of the output is right, and no other operand was written.
    pub(super) fn judge(&mut self, stream: &Stream, image: Vec<u8>) -> Result<(), Fault> {
        let unchanged: Vec<_> =
            self.tensors[..5].iter().flatten().map(|tensor| tensor.check_unchanged(stream)).collect();
        unchanged.into_iter().collect::<Result<(), _>>()?;
        if self.accepted.as_ref() == Some(&image) {
            return Ok(());
        }
        let (spec, values, mut totals) = (self.spec, &*self.values, [0.0; 2]);
        self.out().check_output(&image, &mut |index @ [outer, inner, row, col], bits| {
            let found = decode(spec.out.dtype, bits);
            let interval @ Interval { low, high } = match &self.truth {
                Truth::Recorded(expected) => Interval::exactly(expected[spec.out.number(index)]),
                Truth::Computed(oracle, accuracy) => {
                    if let Some(accuracy) = accuracy {
                        let lines = [values.row(spec, [outer, inner, row]), values.column(spec, [outer, inner, col])];
                        accuracy.add(&mut totals, values, oracle, lines, found);
                    }
                    oracle.expect(spec, values, index)
                }
            };
            let expected = || if low < high { format!("{low:?} to {high:?}") } else { format!("{low:?}") };
            (!interval.holds(found)).then(|| [format!("{found:?}"), expected()])
        })?;
        Accuracy::judge(totals)?;
        self.accepted = Some(image);
        Ok(())
    }
}
