//! The check of a Gemm, BatchedGemm or BsrAddmm.

mod accuracy;
mod call;
pub(crate) mod data;
mod oracle;
pub(crate) mod spec;
mod staged;
mod usage;

use std::sync::Arc;

use data::{Indices, Values};
use polygemm::{Call, Result, Stream};
use spec::{Spec, Usage};
use staged::Staged;

use crate::{Check, Fault, Profile, Session};

/// Operands and a result that were given, and not made up.
pub(crate) struct Recorded {
    pub(crate) indices: Indices,
    pub(crate) values: Arc<Values>,
    /// Every element of the output, in row-major order.
    pub(crate) expected: Vec<f64>,
}

pub(crate) struct ProductCheck {
    pub(crate) spec: Spec,
    pub(crate) recorded: Option<Recorded>,
}

impl ProductCheck {
    fn indices(&self) -> Indices {
        match (&self.recorded, self.spec.sparsity) {
            (Some(recorded), _) => recorded.indices.clone(),
            (None, Some(sparsity)) => Indices::random(&self.spec, sparsity),
            (None, None) => Indices::default(),
        }
    }
}

impl Check for ProductCheck {
    fn profile(&self) -> Profile {
        self.spec.profile()
    }

    fn outline(&self, stream: &Stream, visit: &mut dyn FnMut(&dyn Call) -> Result<()>) -> Result<()> {
        if self.spec.out.shape.contains(&0) {
            return Ok(());
        }
        let indices = self.indices();
        let (layouts, pattern) =
            (call::layouts(&self.spec, &indices)?, call::pattern(&self.spec, &indices, stream.device())?);
        let operands = std::array::from_fn(|slot| layouts[slot].map(|layout| (layout, layout.imaginary(slot))));
        // SAFETY: a shared reference to a call cannot run it, and there are no weights for a plan to read.
        unsafe { call::with_call(&self.spec, (pattern.as_ref(), None), operands, stream, &mut |call| visit(call)) }?
    }

    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault> {
        let (indices, stream) = (self.indices(), session.stream);
        let pattern = call::pattern(&self.spec, &indices, stream.device())?;
        let test: usage::Test = match self.spec.usage {
            Usage::Plain => usage::twice,
            Usage::Threads => usage::from_threads,
            Usage::Graphs => {
                session.require_graphs()?;
                usage::in_graphs
            }
        };
        let stage = |copy| Staged::new(self, &indices, pattern.as_ref(), session, copy);
        let mut copies = (0..self.spec.usage.copies()).map(stage).collect::<Result<Vec<_>, _>>()?;
        session.each_kernel(|kernel| test(&mut copies, stream, kernel));
        Ok(())
    }
}
