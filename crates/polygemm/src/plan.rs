//! Prepared kernels, and the plans that hand them to users.

use std::{any::TypeId, ffi::CString, fmt, ptr, sync::Arc};

use polygemm_core::{
    Error, Handle, Result,
    abi::PREPARE_UNCHECKED,
    ops::{Op, OpId},
};

use crate::{
    Stream,
    call::Step,
    runtime::{
        link::{Link, invoke},
        usage::ordered,
    },
};

/// A kernel that is chosen and prepared for one problem on one device. Clones are cheap.
///
/// A plan is immutable and holds no operands, so threads and streams can share it. It prints why it was chosen.
#[derive(Clone)]
pub struct Plan(pub(crate) Option<Arc<Prepared>>);

impl Plan {
    /// The kernel's name, or `none` for an empty output.
    pub fn kernel(&self) -> &str {
        self.0.as_ref().map_or("none", |prepared| &prepared.name)
    }

    /// The op that the call became once it was normalised; `None` for an empty output.
    pub fn op(&self) -> Option<OpId> {
        self.0.as_ref().map(|prepared| prepared.op)
    }

    /// Bytes of the stream's workspace that a run uses.
    pub fn workspace(&self) -> usize {
        // SAFETY: the kernel is live.
        self.0
            .as_ref()
            .and_then(|prepared| Some(unsafe { prepared.link.table.workspace?(prepared.handle) }))
            .unwrap_or(0)
    }

    /// The problem, the kernel and the reason for the choice.
    pub fn explain(&self) -> String {
        self.to_string()
    }

    #[inline]
    pub(crate) fn kernel_for<O: Op>(&self, stream: &Stream, step: &Step<'_, O>) -> Result<&Prepared> {
        let fits = |prepared: &&Prepared| {
            Arc::ptr_eq(&prepared.link, &stream.queue.link)
                && prepared.structure_id == step.structure_id
                && prepared.problem::<O>().is_some_and(|problem| problem.covers(step.problem))
        };
        self.0.as_deref().filter(fits).ok_or_else(|| {
            let reason = format!(
                "it is for another problem, device, sparse pattern or set of weights. The call is {}; the plan is {self}",
                step.problem
            );
            Error::invalid("plan", reason)
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(prepared) => prepared.fmt(f),
            None => f.write_str("no kernel, because the output is empty"),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A back end's prepared kernel.
pub(crate) struct Prepared {
    link: Arc<Link>,
    handle: Handle,
    op: OpId,
    problem: Box<dyn fmt::Display + Send + Sync>,
    problem_type: TypeId,
    structure_id: u64,
    name: String,
    reason: String,
    /// Whether it stands in for a kernel that could not be tuned during a capture.
    pub(crate) is_provisional: bool,
}

impl Prepared {
    /// Its problem, if that is of this op.
    #[inline]
    pub(crate) fn problem<O: Op>(&self) -> Option<&O> {
        // SAFETY: the problem has this type. `Any` would take a virtual call to tell.
        (self.problem_type == TypeId::of::<O>()).then(|| unsafe { &*ptr::from_ref(&*self.problem).cast() })
    }

    /// Prepares the named kernel for a step. An `unchecked` one skips the back end's own checks.
    pub(crate) fn new<O: Op>(stream: &Stream, step: &Step<'_, O>, name: &str, unchecked: bool) -> Result<Self> {
        let (link, op, mut handle) = (stream.queue.link.clone(), step.problem.id(), Handle::NULL);
        let text = CString::new(name).map_err(|_| Error::Unsupported(format!("there is no kernel {name:?}")))?;
        let (problem, structure) = (ptr::from_ref(step.problem).cast(), ptr::from_ref(step.structure).cast());
        let flags = if unchecked { PREPARE_UNCHECKED } else { 0 };
        // SAFETY: the problem and the structure are this op's, and were validated.
        unsafe { invoke!(link, prepare(op.0, problem, structure, text.as_ptr(), flags, &raw mut handle)) }?;
        let (problem, structure_id) = (Box::new(*step.problem), step.structure_id);
        Ok(Self {
            link,
            handle,
            op,
            problem,
            problem_type: TypeId::of::<O>(),
            structure_id,
            name: name.to_owned(),
            reason: String::new(),
            is_provisional: false,
        })
    }

    /// Records why the kernel was chosen.
    pub(crate) fn because(mut self, reason: String) -> Self {
        self.reason = reason;
        self
    }

    /// Marks the kernel as one to replace once there is a chance to tune.
    pub(crate) fn until_tuned(mut self) -> Self {
        self.is_provisional = true;
        self
    }

    /// # Safety
    ///
    /// The kernel was prepared on the stream's device, for the step's structure and a problem that covers the step's.
    #[inline(always)]
    pub(crate) unsafe fn launch<O: Op>(&self, stream: &Stream, step: &Step<'_, O>) -> Result<()> {
        let uses = step.uses.iter().chain(step.more_uses.iter().copied().flatten());
        let uses = uses.filter_map(|&(allocation, access)| Some((allocation?, access)));
        let args = ptr::from_ref(step.args).cast();
        // SAFETY: a step's arguments are valid for its problem. Buffers are freed in stream order, slices reach only
        // devices that finish before they return, and the caller vouched for foreign memory.
        ordered(&stream.queue, uses, || unsafe { invoke!(self.link, launch(stream.queue.handle, self.handle, args)) })
    }
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { link, problem, name, reason, .. } = self;
        write!(f, "{problem} on {}:{} runs {name}, because {reason}", link.backend, link.ordinal)
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if let Some(release) = self.link.table.release {
            // SAFETY: the kernel is live, and is not launched again.
            unsafe { release(self.link.handle, self.handle) }
        }
    }
}
