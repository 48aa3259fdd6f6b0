//! How a bad key that a kernel meets becomes an error, without the call having to wait for the kernel.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU32, Ordering},
};

use parking_lot::Mutex;
use polygemm_core::{
    Error, Result,
    ops::cache::{Alarm, Fault},
};

use crate::{Buffer, Stream, runtime::stream::Queue};

/// A cache's alarm in pinned memory, with the limits that its messages name.
pub(super) struct Watch {
    pub(super) alarm: Buffer<Alarm>,
    table_rows: usize,
    slots: usize,
}

impl Watch {
    /// An alarm that the device's streams check when they are waited for.
    pub(super) fn new(stream: &Stream, table_rows: usize, slots: usize) -> Result<Arc<Self>> {
        let watch = Arc::new(Self { alarm: stream.pinned(1)?, table_rows, slots });
        let mut watches = stream.device.0.alarms.0.lock();
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&watch));
        Ok(watch)
    }

    /// The error that an alarm stands for, if it is raised.
    pub(super) fn report(&self, Alarm { value, position, fault }: Alarm) -> Result<()> {
        let Self { table_rows, slots, .. } = self;
        let (operand, rule) = match bytemuck::checked::try_cast(fault) {
            Err(_) => return Ok(()),
            Ok(Fault::Key) => ("keys", format!("the table has {table_rows} rows")),
            Ok(Fault::Slot) => ("slots", format!("the cache has {slots} slots")),
            Ok(Fault::Offset) => ("offsets", "offsets must ascend from 0 or more to at most the number of keys".into()),
            Ok(Fault::Index) => {
                ("indices", format!("it must lie in its feature, and in the table of {table_rows} rows"))
            }
            Ok(Fault::Tag) => ("tags", format!("a tag is -1, or a key below {table_rows} that is once in its own set")),
        };
        Err(Error::Index { operand, position: position as usize, value, rule })
    }

    /// Reports the alarm and resets it.
    pub(super) fn take(&self) -> Result<()> {
        let alarm = self.alarm.as_ptr();
        // SAFETY: the memory is pinned and live. Kernels on other streams may write it, which can only change which
        // bad element is named.
        unsafe {
            let fault = AtomicU32::from_ptr(&raw mut (*alarm).fault).swap(0, Ordering::SeqCst);
            self.report(Alarm { fault, ..alarm.read_volatile() })
        }
    }
}

/// The alarms of one device's caches.
#[derive(Default)]
pub(crate) struct Alarms(Mutex<Vec<Weak<Watch>>>);

impl Alarms {
    /// Reports one raised alarm of a cache that has been used on a stream.
    pub(crate) fn check(&self, queue: &Queue) -> Result<()> {
        let watches = self.0.lock();
        let live = watches.iter().filter_map(Weak::upgrade);
        live.filter(|watch| watch.alarm.allocation.is_known_to(queue)).try_for_each(|watch| watch.take())
    }
}
