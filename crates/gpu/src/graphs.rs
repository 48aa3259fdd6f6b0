//! Keeping objects alive for as long as a vendor's graph that uses them.

use std::{any::Any, ffi::c_void, mem, sync::Arc};

use parking_lot::Mutex;

/// An object that a graph holds.
pub type Retained = Arc<dyn Any + Send + Sync>;

/// What destroyed graphs held. A driver's callback may not call the driver, so these are dropped by [`bury`].
static RELEASED: Mutex<Vec<Retained>> = Mutex::new(Vec::new());

/// The pointer and the destructor to make a driver's user object of. The driver calls the one with the other, once.
pub fn user_object(object: Retained) -> (*mut c_void, unsafe extern "C" fn(*mut c_void)) {
    unsafe extern "C" fn release(object: *mut c_void) {
        // SAFETY: the driver calls this once, with the box below.
        RELEASED.lock().push(*unsafe { Box::from_raw(object.cast::<Retained>()) });
    }
    (Box::into_raw(Box::new(object)).cast(), release)
}

/// Drops what destroyed graphs held.
pub fn bury() {
    let released = mem::take(&mut *RELEASED.lock());
    drop(released);
}
