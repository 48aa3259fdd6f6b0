//! An open device.

use std::{
    collections::BTreeMap,
    env, fmt,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;
use polygemm_core::{
    Backend, Handle, Result,
    abi::{self, Sink, Table},
    ops::OpId,
};

use super::{
    choice,
    link::{Checked, Link},
    stream::{Queue, Stream},
};
use crate::{
    cache::Alarms,
    select::PlanCache,
    tune::{Settings, Tuner},
};

/// An open CPU or GPU. Clones are cheap and name the same device.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) plans: PlanCache,
    pub(crate) tuner: Tuner,
    pub(crate) alarms: Alarms,
    pub(crate) default_queue: Arc<Queue>,
    facts: OnceLock<BTreeMap<String, String>>,
    pub(crate) link: Arc<Link>,
}

impl Device {
    /// The device that `POLYGEMM_BACKEND` names, as for [`Device::open`]; without the variable, `auto`.
    pub fn from_env() -> Result<Self> {
        Self::open(&env::var_os("POLYGEMM_BACKEND").unwrap_or_default().to_string_lossy())
    }

    /// Opens `cpu`, `cuda`, `rocm`, `level-zero`, a plug-in's name, or `auto`: the first usable GPU, else the CPU.
    ///
    /// `:N` picks a device, and a comma list is an order of preference. Letter case and spaces do not matter. Opening
    /// a device that is still open gives the same device.
    pub fn open(choice: &str) -> Result<Self> {
        // A bad setting is no fault of a back end's, and must not read as one.
        Settings::from_env()?;
        choice::open(choice)
    }

    /// Opens a device of a back end inside the caller's own context, such as a `CUcontext`.
    ///
    /// # Safety
    ///
    /// `context` belongs to that back end's vendor and device, and outlives everything made from the result.
    pub unsafe fn from_native(backend: &str, ordinal: usize, context: Handle) -> Result<Self> {
        // SAFETY: the contract is the caller's.
        Self::new(unsafe { choice::named(backend)?.open(ordinal, context) }?)
    }

    /// Opens a device of a back end that is written in Rust and linked in by the application.
    ///
    /// # Safety
    ///
    /// The back end's kernels touch only the memory that their problem and arguments describe.
    pub unsafe fn from_backend<B: Backend>(ordinal: usize) -> Result<Self> {
        // SAFETY: the table's glue keeps the entries' contracts, and the caller vouches for the kernels.
        unsafe { Self::from_table(&abi::table::<B>(), ordinal) }
    }

    /// Opens a device of the back end behind a table, which is copied.
    ///
    /// # Safety
    ///
    /// The table is as long as it says, and its entries keep their contracts and stay loaded.
    pub unsafe fn from_table(table: *const Table, ordinal: usize) -> Result<Self> {
        // SAFETY: the contract is the caller's, and there is no foreign context.
        Self::new(unsafe { Checked::new(table)?.open(ordinal, Handle::NULL) }?)
    }

    pub(crate) fn shared(backend: &Checked, ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<(String, usize), Weak<Shared>>> = Mutex::new(BTreeMap::new());
        let (key, mut open) = ((backend.name.clone(), ordinal), OPEN.lock());
        if let Some(shared) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(Self(shared));
        }
        // SAFETY: there is no foreign context.
        let device = Self::new(unsafe { backend.open(ordinal, Handle::NULL) }?)?;
        open.insert(key, Arc::downgrade(&device.0));
        Ok(device)
    }

    fn new(link: Link) -> Result<Self> {
        let link = Arc::new(link);
        let default_queue = Queue::create(&link)?;
        Ok(Self(Arc::new(Shared {
            plans: PlanCache::default(),
            tuner: Tuner::from_env()?,
            alarms: Alarms::default(),
            default_queue,
            facts: OnceLock::new(),
            link,
        })))
    }

    /// The back end's name.
    pub fn backend(&self) -> &str {
        &self.0.link.backend
    }

    /// The device's number within its back end.
    pub fn ordinal(&self) -> usize {
        self.0.link.ordinal
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.0.link.name
    }

    /// Whether the device works on the host's memory, and so takes views of plain slices.
    #[inline]
    pub fn has_host_memory(&self) -> bool {
        self.0.link.host_memory
    }

    /// Whether the kernels run on something other than the hardware that the device stands for.
    pub fn is_emulated(&self) -> bool {
        self.facts().get("emulated").is_some_and(|emulated| emulated != "false")
    }

    /// Facts such as `driver`, `libraries`, `architecture`, `emulated`, `memory_bytes` and `cache_bytes`.
    ///
    /// The first call may load the vendor's libraries to learn their versions.
    pub fn facts(&self) -> &BTreeMap<String, String> {
        self.0.facts.get_or_init(|| {
            let link = &self.0.link;
            let facts = link.table.describe.and_then(|describe| {
                // SAFETY: the device is open, and the sink and the failure are live during the call.
                Sink::collect(|sink, failure| unsafe { describe(link.handle, sink, failure) }).ok()
            });
            facts.into_iter().flatten().map(|(key, value)| (key, value.unwrap_or_default())).collect()
        })
    }

    /// The kernel families that this device has for an op. A kernel's name is its family's, then maybe `:settings`.
    pub fn families(&self, op: OpId) -> Result<Vec<String>> {
        let link = &self.0.link;
        let families = link.table.families.ok_or_else(|| link.lacks("families"))?;
        // SAFETY: the device is open, and the sink and the failure are live during the call.
        let names = Sink::collect(|sink, failure| unsafe { families(link.handle, op.0, sink, failure) })?;
        Ok(names.into_iter().map(|(name, _)| name).collect())
    }

    /// The vendor's context, such as a `CUcontext`; null if the back end has none.
    pub fn native_context(&self) -> Handle {
        // SAFETY: the device is open.
        self.0.link.table.native_context.map_or(Handle::NULL, |native| unsafe { native(self.0.link.handle) })
    }

    /// The device's own stream, which all its clones share.
    pub fn stream(&self) -> Stream {
        Stream { device: self.clone(), queue: self.0.default_queue.clone() }
    }

    /// A stream whose work may overlap that of the others.
    pub fn new_stream(&self) -> Result<Stream> {
        Ok(Stream { device: self.clone(), queue: Queue::create(&self.0.link)? })
    }

    /// Adopts a vendor's stream, such as a `CUstream`, without owning it. On the CPU the handle is ignored.
    ///
    /// # Safety
    ///
    /// The stream belongs to this device, is the same stream on every thread, and outlives the result and every buffer
    /// that is used on it. If the caller captures it into a graph, the operands outlive the graph's replays.
    pub unsafe fn import_stream(&self, native: Handle) -> Result<Stream> {
        // SAFETY: the contract is the caller's.
        Ok(Stream { device: self.clone(), queue: unsafe { Queue::import(&self.0.link, native) }? })
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} ({})", self.backend(), self.ordinal(), self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
