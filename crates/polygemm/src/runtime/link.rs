//! The host's end of the plug-in table.

use std::ffi::CStr;

use polygemm_core::{
    DeviceInfo, Error, Handle, Result,
    abi::{ABI_MAJOR, FLAG_HOST_MEMORY, Failure, Sink, Table, read_sized},
};

/// Calls a fallible entry of a [`Link`]'s table with the device first and the failure last. An entry that is not there
/// is unsupported. The expansion is an unsafe call.
macro_rules! invoke {
    ($link:expr, $entry:ident($($argument:expr),*)) => {
        match $link.table.$entry {
            Some(entry) => polygemm_core::abi::Failure::check(|failure| entry($link.handle, $($argument,)* failure)),
            None => Err($link.lacks(stringify!($entry))),
        }
    };
}
pub(crate) use invoke;

/// A back end's table, checked and copied.
pub(crate) struct Checked {
    pub(crate) name: String,
    table: Table,
}

impl Checked {
    /// # Safety
    ///
    /// `table` is null or points at a table, of any length, whose entries keep their contracts and stay loaded.
    pub(crate) unsafe fn new(table: *const Table) -> Result<Self> {
        let refuse = |reason: String| Err(Error::Plugin(reason));
        if table.is_null() {
            return refuse("its entry point returned no table".into());
        }
        // SAFETY: the caller vouches for the table.
        let table: Table = unsafe { read_sized(table.cast()) };
        if table.abi_major != ABI_MAJOR {
            return refuse(other_version(table.abi_major));
        }
        macro_rules! absent {
            ($($entry:ident),*) => {
                [$((stringify!($entry), table.$entry.is_none())),*].into_iter().find(|entry| entry.1)
            };
        }
        let required =
            absent!(devices, open, close, allocate, free, copy, families, candidates, prepare, launch, release);
        let queued = absent!(
            destroy_stream,
            synchronize,
            create_event,
            destroy_event,
            record_event,
            wait_event,
            poll_event,
            elapsed
        );
        if let Some((entry, _)) = required.or(queued.filter(|_| table.create_stream.is_some())) {
            return refuse(format!("its table lacks the required entry `{entry}`"));
        }
        if table.name.is_null() {
            return refuse("its table has no name".into());
        }
        // SAFETY: a table's name is a terminated string.
        Ok(Self { name: unsafe { CStr::from_ptr(table.name) }.to_string_lossy().to_lowercase(), table })
    }

    pub(crate) fn has_host_memory(&self) -> bool {
        self.table.flags & FLAG_HOST_MEMORY != 0
    }

    pub(crate) fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let Some(devices) = self.table.devices else { return Ok(Vec::new()) };
        // SAFETY: the sink and the failure are live during the call.
        let found = Sink::collect(|sink, failure| unsafe { devices(sink, failure) })?;
        Ok(found.into_iter().map(|(name, unusable)| DeviceInfo { name, unusable }).collect())
    }

    /// # Safety
    ///
    /// `context` is null, or a context of this vendor and device that outlives the result.
    pub(crate) unsafe fn open(&self, ordinal: usize, context: Handle) -> Result<Link> {
        let (backend, mut devices) = (self.name.clone(), self.devices()?);
        if ordinal >= devices.len() {
            return Err(Error::Unavailable(format!("there is no device {ordinal}: it found {}", devices.len())));
        }
        let DeviceInfo { name, unusable } = devices.swap_remove(ordinal);
        if let Some(reason) = unusable {
            return Err(Error::Unavailable(format!("device {ordinal} ({name}): {reason}")));
        }
        let mut handle = Handle::NULL;
        if let Some(open) = self.table.open {
            // SAFETY: the ordinal is in range, and the caller vouches for the context.
            Failure::check(|failure| unsafe { open(ordinal as u32, context, &raw mut handle, failure) })?;
        }
        Ok(Link { table: self.table, handle, backend, ordinal, name, host_memory: self.has_host_memory() })
    }
}

/// Why a plug-in of another major version is refused.
pub(crate) fn other_version(major: u32) -> String {
    format!("it was built for version {major} of the plug-in interface, and this host has version {ABI_MAJOR}")
}

/// An open device of a back end. Everything that came from the device holds this, so it is closed last.
pub(crate) struct Link {
    pub(crate) table: Table,
    pub(crate) handle: Handle,
    pub(crate) backend: String,
    pub(crate) ordinal: usize,
    pub(crate) name: String,
    pub(crate) host_memory: bool,
}

impl Link {
    /// Whether work is queued. If not, every call finishes before it returns.
    #[inline]
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.table.create_stream.is_some()
    }

    #[cold]
    pub(crate) fn lacks(&self, entry: &str) -> Error {
        Error::Unsupported(format!("the {} back end has no `{entry}`", self.backend))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            // SAFETY: the device is open, and nothing that came from it is left.
            unsafe { close(self.handle) }
        }
    }
}
