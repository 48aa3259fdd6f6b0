//! A back end with streams, events and graphs, and with at most one flaw.
//!
//! Each family has two kernels, and a kernel's flaw is only in the second, which is never the default.

mod cache;
mod lookup;
mod product;
pub mod queues;

use std::{env, ffi::CStr, sync::LazyLock};

use polygemm::{
    Device, Handle, Result,
    backend::{
        Backend, DeviceInfo, Family, Kernel, Offer, Registry, Request,
        ops::{BsrProblem, GemmProblem, LookupProblem, Op, cache::CacheProblem},
    },
};
use queues::Queues;

/// The variable that names the flaw.
pub const FLAW: &str = "POLYGEMM_MOCK_FLAW";
/// A name that needs escaping everywhere.
pub const DEVICE_NAME: &str = "<Mock> & \"Sons\" \u{1}]]>";

macro_rules! flaws {
    ($($name:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Flaw { $($name),* }
        const FLAWS: &[Flaw] = &[$(Flaw::$name),*];
    };
}

flaws! {
    Sound,
    ReadsOldOutput, DropsOneTerm, SkipsEdgeColumn, UsesTf32, HalvesPartialSums, TruncatesSums, SumsF64InF32, RoundsTwice,
    SaturatesPairs, ReluDropsNan, SwapsGelus, WritesPastRow, WritesToA, ReadsPastEnd, AssumesAlignment, Wanders,
    WrapsOffsets, CapsBatch, AssumesEvenLists, MultipliesAbsentBlocks, SkipsRepeatedColumns,
    FlushesSubnormals, NegatesSubnormals, ExportsZeros, SkipsPrefetch, CrashesInPrefetch, HasLittleMemory,
    MatchesEmptyWay, TakesLastWay, ComparesHalfKeys, ReadsWholeWarp, IgnoresLimit,
    Crashes, Hangs, Panics, LosesDevice, RefusesAtLaunch, CrashesOnce, CrashesAtExit, DeclinesEverything, HasUnreachableFamily, NeverPrepares,
    IgnoresEvents, FreesAtOnce, RunsDuringCapture
}

pub fn flaw() -> Flaw {
    static CHOSEN: LazyLock<Flaw> = LazyLock::new(|| {
        let name = env::var(FLAW).unwrap_or_default();
        FLAWS.iter().copied().find(|flaw| format!("{flaw:?}") == name).unwrap_or(Flaw::Sound)
    });
    *CHOSEN
}

pub fn open() -> Result<Device> {
    // SAFETY: the sound kernels keep to their operands, and the others run only in worker processes.
    unsafe {
        // Only the host's memory has no-access pages, and takes gigabytes without filling them.
        if matches!(flaw(), Flaw::ReadsPastEnd | Flaw::WrapsOffsets) {
            Device::from_backend::<Mock<true>>(0)
        } else {
            Device::from_backend::<Mock<false>>(0)
        }
    }
}

pub struct Mock<const HOST: bool>(Queues);

impl<const HOST: bool> Backend for Mock<HOST> {
    const NAME: &'static CStr = c"mock";
    const HOST_MEMORY: bool = HOST;
    type Runtime = Queues;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo { name: DEVICE_NAME.into(), unusable: None }])
    }

    unsafe fn open(_: usize, _: Handle) -> Result<Self> {
        Ok(Self(Queues::default()))
    }

    fn runtime(&self) -> &Queues {
        &self.0
    }

    fn register(&self, registry: &mut Registry<Self>) {
        registry.add::<GemmProblem>(Pair("dense"));
        registry.add::<BsrProblem>(Pair("sparse"));
        registry.add::<LookupProblem>(Pair("lookup"));
        if matches!(flaw(), Flaw::ExportsZeros | Flaw::SkipsPrefetch | Flaw::CrashesInPrefetch) {
            for step in ["find", "prefetch", "export"] {
                registry.add::<CacheProblem>(Pair(step));
            }
        }
        if flaw() == Flaw::HasUnreachableFamily {
            registry.add::<GemmProblem>(Pair("unreachable"));
        }
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let memory = (flaw() == Flaw::HasLittleMemory).then(|| ("memory_bytes", (1u64 << 30).to_string()));
        [("driver", "mock 1.0".into())].into_iter().chain(memory).collect()
    }
}

impl<const HOST: bool> Drop for Mock<HOST> {
    fn drop(&mut self) {
        if flaw() == Flaw::CrashesAtExit {
            std::process::abort();
        }
    }
}

/// The work of a prepared kernel, given its arguments.
type Compute<O> = std::sync::Arc<dyn Fn(&<O as Op>::Args) + Send + Sync>;

/// An op that the mock computes.
trait Computed: Op {
    fn belongs_to(&self, _family: &str) -> bool {
        true
    }

    fn prepare(request: &Request<'_, Self>, flaw: Flaw) -> Compute<Self>;
}

/// A family of a sound kernel, and one with the flaw.
struct Pair(&'static str);

impl<const HOST: bool, O: Computed> Family<Mock<HOST>, O> for Pair {
    type Config = &'static str;

    fn name(&self) -> &str {
        self.0
    }

    fn offers(&self, _: &Mock<HOST>, problem: &O) -> Vec<Offer<&'static str>> {
        let serves = self.0 != "unreachable" && problem.belongs_to(self.0) && flaw() != Flaw::DeclinesEverything;
        ["flawed=0", "flawed=1"].into_iter().filter(|_| serves).map(|config| Offer { rank: 0, config }).collect()
    }

    fn prepare(
        &self,
        _: &Mock<HOST>,
        request: &Request<'_, O>,
        config: &str,
    ) -> Result<Box<dyn Kernel<Mock<HOST>, O>>> {
        let flaw = if config == "flawed=1" { flaw() } else { Flaw::Sound };
        if flaw == Flaw::NeverPrepares {
            return Err(polygemm::Error::Unsupported("not this one either".into()));
        }
        Ok(Box::new(Prepared::<O>(O::prepare(request, flaw), flaw)))
    }
}

struct Prepared<O: Op>(Compute<O>, Flaw);

impl<const HOST: bool, O: Op> Kernel<Mock<HOST>, O> for Prepared<O> {
    unsafe fn launch(&self, device: &Mock<HOST>, stream: Handle, args: &O::Args) -> Result<()> {
        match self.1 {
            Flaw::Crashes => std::process::abort(),
            Flaw::CrashesOnce if queues::is_first_in_run() => std::process::abort(),
            Flaw::Hangs => loop {
                std::thread::park();
            },
            Flaw::Panics => panic!("an assertion of the back end's failed"),
            Flaw::LosesDevice => device.0.lose(),
            Flaw::RefusesAtLaunch => return Err(polygemm::Error::Unsupported("on second thoughts".into())),
            _ => {}
        }
        let (compute, args) = (self.0.clone(), *args);
        device.0.queue(stream, move || compute(&args));
        Ok(())
    }
}
