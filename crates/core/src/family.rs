//! Kernel families: how a back end offers, prepares and launches its kernels.
//!
//! A candidate is named `family` or `family:key=value,key=value`. Tuning files store these names, and the tuner takes
//! two names that differ in one value for neighbours, so a name must keep its meaning.

use std::{ffi::c_void, fmt::Display, marker::PhantomData};

use crate::{
    Error, Handle, Result,
    abi::{read_problem, read_sized},
    ops::Op,
};

/// Where an [`Offer`] stands among those of all families. The highest rank is the default.
pub mod rank {
    /// Plain and slow: there to be compared with.
    pub const REFERENCE: i32 = 0;
    /// Serves every problem at a fair speed.
    pub const PORTABLE: i32 = 100;
    /// Could win when timed, but is not a family's best guess.
    pub const ALTERNATIVE: i32 = 200;
    /// A family's best guess, where the vendor's library is expected to be faster.
    pub const NATIVE: i32 = 300;
    /// The vendor's library.
    pub const VENDOR: i32 = 400;
    /// Expected to beat the vendor's library on this problem.
    pub const PREFERRED: i32 = 500;
}

/// One configuration of a family that can serve a problem.
#[derive(Clone, Debug)]
pub struct Offer<C> {
    /// See [`rank`]. Equal ranks keep their order.
    pub rank: i32,
    /// The settings, which print as `key=value,key=value` or as nothing.
    pub config: C,
}

/// What a kernel is prepared for.
#[derive(Debug)]
pub struct Request<'a, O: Op> {
    /// The problem.
    pub problem: &'a O,
    /// The op's fixed data. Host pointers in it are valid only during the call.
    pub structure: &'a O::Structure,
    /// Whether to hand the kernel over without any check of the back end's own, as the conformance suite asks.
    pub unchecked: bool,
}

/// Kernels for op `O` on device `D` that differ only in settings.
pub trait Family<D, O: Op>: Send + Sync + 'static {
    /// The settings. Use `&'static str` and `""` where there are none.
    type Config: Display;

    /// The stable name, unique on the device.
    fn name(&self) -> &str;

    /// The configurations that compute `problem` rightly, or none. This compiles and allocates nothing on the device.
    fn offers(&self, device: &D, problem: &O) -> Vec<Offer<Self::Config>>;

    /// Makes one of the offers ready to launch. It must leave any graph capture on this thread undisturbed.
    ///
    /// After [`Error::Backend`] the call fails; after any other error the host tries the next candidate.
    fn prepare(&self, device: &D, request: &Request<'_, O>, config: Self::Config) -> Result<Box<dyn Kernel<D, O>>>;
}

/// A kernel that is prepared for one problem. It may be launched from many threads at once.
pub trait Kernel<D, O: Op>: Send + Sync {
    /// Bytes of the stream's workspace that a launch uses.
    fn workspace(&self) -> usize {
        0
    }

    /// Runs or queues the kernel. A warm launch does not allocate or synchronise.
    ///
    /// # Safety
    ///
    /// `stream` is the device's, and `args` points at operands that fit the problem, keep the op's overlap rules and
    /// stay valid until the stream has passed the call.
    unsafe fn launch(&self, device: &D, stream: Handle, args: &O::Args) -> Result<()>;
}

/// The families of one device.
pub struct Registry<D> {
    families: Vec<Box<dyn AnyFamily<D>>>,
}

impl<D: 'static> Registry<D> {
    pub(crate) fn new() -> Self {
        Self { families: Vec::new() }
    }

    /// Adds a family.
    pub fn add<O: Op>(&mut self, family: impl Family<D, O>) {
        self.families.push(Box::new(Typed(family, PhantomData)));
    }

    /// The families that serve an op.
    pub(crate) fn of(&self, op: u32) -> impl Iterator<Item = &dyn AnyFamily<D>> {
        self.families.iter().map(Box::as_ref).filter(move |family| family.serves(op))
    }
}

/// A [`Family`] whose op is known only at run time. Each pointer is to the size-prefixed struct of an op that it serves.
pub(crate) trait AnyFamily<D>: Send + Sync {
    fn name(&self) -> &str;
    fn serves(&self, op: u32) -> bool;
    unsafe fn offers(&self, device: &D, problem: *const c_void) -> Vec<Offer<String>>;
    unsafe fn prepare(
        &self,
        device: &D,
        problem: *const c_void,
        structure: *const c_void,
        name: &str,
        unchecked: bool,
    ) -> Result<Box<dyn AnyKernel<D>>>;
}

/// A [`Kernel`] whose op is known only at run time.
pub(crate) trait AnyKernel<D>: Send + Sync {
    fn workspace(&self) -> usize;
    unsafe fn launch(&self, device: &D, stream: Handle, args: *const c_void) -> Result<()>;
}

struct Typed<F, O>(F, PhantomData<fn(O)>);

fn candidate_name(family: &str, config: &impl Display) -> String {
    let settings = config.to_string();
    if settings.is_empty() { family.to_owned() } else { format!("{family}:{settings}") }
}

impl<D: 'static, O: Op, F: Family<D, O>> AnyFamily<D> for Typed<F, O> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn serves(&self, op: u32) -> bool {
        O::IDS.iter().any(|id| id.0 == op)
    }

    unsafe fn offers(&self, device: &D, problem: *const c_void) -> Vec<Offer<String>> {
        // SAFETY: the caller passes this op's problem.
        let Some(problem) = (unsafe { read_problem::<O>(problem) }) else { return Vec::new() };
        let offers = self.0.offers(device, &problem).into_iter();
        offers.map(|offer| Offer { rank: offer.rank, config: candidate_name(self.name(), &offer.config) }).collect()
    }

    unsafe fn prepare(
        &self,
        device: &D,
        problem: *const c_void,
        structure: *const c_void,
        name: &str,
        unchecked: bool,
    ) -> Result<Box<dyn AnyKernel<D>>> {
        let declined = || Error::Unsupported(format!("kernel {name} does not serve this problem"));
        // SAFETY: the caller passes this op's problem and structure.
        let (problem, structure) = unsafe { (read_problem::<O>(problem), read_sized::<O::Structure>(structure)) };
        let problem = problem.ok_or_else(declined)?;
        // Finding the name among the offers is what re-checks a stored choice.
        let mut offers = self.0.offers(device, &problem).into_iter();
        let offer = offers.find(|offer| candidate_name(self.name(), &offer.config) == name).ok_or_else(declined)?;
        let request = Request { problem: &problem, structure: &structure, unchecked };
        Ok(Box::new(self.0.prepare(device, &request, offer.config)?))
    }
}

impl<D, O: Op> AnyKernel<D> for Box<dyn Kernel<D, O>> {
    fn workspace(&self) -> usize {
        self.as_ref().workspace()
    }

    unsafe fn launch(&self, device: &D, stream: Handle, args: *const c_void) -> Result<()> {
        // SAFETY: the caller passes this op's arguments and keeps the contract of `Kernel::launch`.
        unsafe { self.as_ref().launch(device, stream, &read_sized(args)) }
    }
}
