//! What every op can do once its operands are given: run, list its kernels, and make or follow a plan.

use std::sync::Arc;

use polygemm_core::{Offer, Result, ops::Op};

use crate::{
    Plan, Stream,
    plan::Prepared,
    runtime::usage::{Access, Allocation},
    select::{self, PlanCache},
};

/// An op with its operands.
///
/// Every method first validates the call, and a refused call leaves the output untouched. A call can be run again.
pub trait Call {
    /// Queues the op on the best known kernel, which is chosen and prepared the first time that a problem is met.
    ///
    /// A warm call does not allocate or synchronise, and can be captured in a graph.
    fn run(&mut self, stream: &Stream) -> Result<()>;

    /// The plan that [`run`](Self::run) would follow. It holds no operands, and serves every call of the same problem.
    fn plan(&self, stream: &Stream) -> Result<Plan>;

    /// The names of the kernels that serve this call, best guess first. There are none for an empty output.
    fn candidates(&self, stream: &Stream) -> Result<Vec<String>>;

    /// A plan that uses the named kernel, whatever the tuning results or the back end's own checks say.
    fn plan_kernel(&self, stream: &Stream, kernel: &str) -> Result<Plan>;

    /// Queues the op by a plan that was made for the same shapes, strides, types and epilogue, and no better alignment.
    fn run_plan(&mut self, plan: &Plan, stream: &Stream) -> Result<()>;
}

/// A buffer that a call uses, if the operand is in one.
pub(crate) type Use<'a> = (Option<&'a Arc<Allocation>>, Access);

/// A call that is validated and normalised: all that the table needs. Its arguments are valid for its problem.
pub struct Step<'a, O: Op> {
    pub(crate) problem: &'a O,
    pub(crate) structure: &'a O::Structure,
    /// Tells the structure from others that have the same problem; zero if the op has none.
    pub(crate) structure_id: u64,
    pub(crate) args: &'a O::Args,
    pub(crate) uses: &'a [Use<'a>],
    /// The buffers behind the entries of pointer arrays.
    pub(crate) more_uses: &'a [&'a [Use<'a>]],
    /// Where the choice of kernel is remembered.
    pub(crate) plans: &'a PlanCache,
}

/// Does something with a step, whatever its op.
pub trait Visitor {
    type Output;

    /// The call has no work to do.
    fn nothing(self) -> Result<Self::Output>;

    fn step<O: Op>(self, stream: &Stream, step: &Step<'_, O>) -> Result<Self::Output>;
}

/// Turns a call into its step.
pub trait Lower {
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output>;
}

impl<L: Lower> Call for L {
    #[inline]
    fn run(&mut self, stream: &Stream) -> Result<()> {
        self.lower(stream, Run(None))
    }

    fn plan(&self, stream: &Stream) -> Result<Plan> {
        self.lower(stream, MakePlan(None))
    }

    fn candidates(&self, stream: &Stream) -> Result<Vec<String>> {
        Ok(self.lower(stream, List)?.into_iter().map(|offer| offer.config).collect())
    }

    fn plan_kernel(&self, stream: &Stream, kernel: &str) -> Result<Plan> {
        self.lower(stream, MakePlan(Some(kernel)))
    }

    #[inline]
    fn run_plan(&mut self, plan: &Plan, stream: &Stream) -> Result<()> {
        self.lower(stream, Run(Some(plan)))
    }
}

struct Run<'a>(Option<&'a Plan>);

impl Visitor for Run<'_> {
    type Output = ();

    fn nothing(self) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn step<O: Op>(self, stream: &Stream, step: &Step<'_, O>) -> Result<()> {
        // SAFETY: in both arms the kernel was prepared on this device, for a problem that covers the step's.
        unsafe {
            match self.0 {
                Some(plan) => plan.kernel_for(stream, step)?.launch(stream, step),
                None => select::with_kernel(stream, step, |kernel| kernel.launch(stream, step)),
            }
        }
    }
}

struct MakePlan<'a>(Option<&'a str>);

impl Visitor for MakePlan<'_> {
    type Output = Plan;

    fn nothing(self) -> Result<Plan> {
        Ok(Plan(None))
    }

    fn step<O: Op>(self, stream: &Stream, step: &Step<'_, O>) -> Result<Plan> {
        Ok(Plan(Some(match self.0 {
            Some(name) => Arc::new(Prepared::new(stream, step, name, true)?.because("it was asked for by name".into())),
            None => select::kernel(stream, step)?,
        })))
    }
}

/// Lists a call's candidates with their ranks.
pub(crate) struct List;

impl Visitor for List {
    type Output = Vec<Offer<String>>;

    fn nothing(self) -> Result<Self::Output> {
        Ok(Vec::new())
    }

    fn step<O: Op>(self, stream: &Stream, step: &Step<'_, O>) -> Result<Self::Output> {
        select::offers(stream.device(), step.problem)
    }
}
