//! Immediate command lists and events. A command runs only when the host waits for it or for something behind it, so
//! a missing dependency gives a wrong result every time.

use std::{
    collections::{BTreeSet, VecDeque},
    ffi::c_void,
    ptr,
    sync::LazyLock,
    time::Instant,
};

use parking_lot::Mutex;
use polygemm_level_zero_sys::*;

use crate::{
    Objects,
    devices::{COMPUTE_GROUP, TICKS_PER_SECOND, TIMESTAMP_BITS},
    memory::{self, Allocation},
    modules,
};

/// An event that is polled this often is run up to, since otherwise a caller that only polls would never see it.
const PATIENCE: u32 = 16;

/// What a command does. An error is the rule that it broke.
type Action = Box<dyn FnOnce() -> Result<(), String> + Send>;

fn infallible(action: impl FnOnce() + Send + 'static) -> Action {
    Box::new(|| {
        action();
        Ok(())
    })
}

struct Command {
    waits: Vec<usize>,
    action: Action,
    signal: Option<usize>,
    /// The addresses of its allocations, and the handle of its kernel.
    uses: Vec<usize>,
}

struct List {
    context: usize,
    commands: VecDeque<Command>,
}

#[derive(Default)]
struct Event {
    pool: usize,
    signalled: bool,
    /// The list in which its signal is queued.
    list: Option<usize>,
    waiters: u32,
    polls: u32,
}

struct Queues {
    lists: Objects<List>,
    /// The events that each pool has room for.
    pools: Objects<u32>,
    events: Objects<Event>,
    lost: bool,
}

static QUEUES: Mutex<Queues> =
    Mutex::new(Queues { lists: Objects::new(), pools: Objects::new(), events: Objects::new(), lost: false });

impl Queues {
    fn status(&self) -> ze_result_t {
        if self.lost { ZE_RESULT_ERROR_DEVICE_LOST } else { ZE_RESULT_SUCCESS }
    }

    /// Runs the first command of a list, if it has one. A lost device only goes through the motions.
    fn step(&mut self, list: usize) -> bool {
        let Some(command) = self.lists.get(list).commands.pop_front() else { return false };
        for event in command.waits {
            self.reach(event);
            self.events.get(event).waiters -= 1;
        }
        if !self.lost
            && let Err(rule) = (command.action)()
        {
            eprintln!("level-zero emulator: {rule}");
            self.lost = true;
        }
        if let Some(event) = command.signal {
            let event = self.events.get(event);
            (event.signalled, event.list) = (true, None);
        }
        true
    }

    fn reach(&mut self, event: usize) {
        while !self.events.get(event).signalled {
            let list = self.events.get(event).list.expect("nothing will signal an event that is waited for");
            assert!(self.step(list), "two lists wait for each other");
        }
    }

    fn idle_event(&mut self, event: ze_event_handle_t) -> &mut Event {
        let event = self.events.get(event.addr());
        assert!(event.list.is_none() && event.waiters == 0, "an event is reset or destroyed while a command uses it");
        event
    }
}

/// Whether a queued command uses the allocation at this address, or the kernel with this handle.
pub(crate) fn is_queued(object: usize) -> bool {
    QUEUES.lock().lists.0.values().flat_map(|list| &list.commands).any(|command| command.uses.contains(&object))
}

/// The events of a command: the one that it signals, and a count and an array of those that it waits for.
type Events = (ze_event_handle_t, u32, *mut ze_event_handle_t);

unsafe fn append(
    list: ze_command_list_handle_t,
    (signal, count, waits): Events,
    memory: &[Allocation],
    kernel: Option<usize>,
    action: Action,
) -> ze_result_t {
    static APPENDING: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let list = list.addr();
    assert!(APPENDING.lock().insert(list), "two threads append to one list at once");
    let mut queues = QUEUES.lock();
    if !queues.lost {
        let context = queues.lists.get(list).context;
        assert!(memory.iter().all(|it| it.context == context), "a command uses memory of another context");
        let waits: Vec<_> = (0..count as usize).map(|index| (*waits.add(index)).addr()).collect();
        waits.iter().for_each(|&event| queues.events.get(event).waiters += 1);
        let signal = (!signal.is_null()).then(|| {
            let event = queues.events.get(signal.addr());
            assert!(!event.signalled && event.list.replace(list).is_none(), "an event is signalled twice");
            signal.addr()
        });
        let uses = memory.iter().map(|it| it.range.start).chain(kernel).collect();
        queues.lists.get(list).commands.push_back(Command { waits, action, signal, uses });
    }
    APPENDING.lock().remove(&list);
    queues.status()
}

/// The allocation of a range, unless that is ordinary host memory.
fn holder(address: usize, bytes: usize) -> Option<Allocation> {
    memory::find(address).inspect(|it| assert!(address + bytes <= it.range.end, "a range passes its allocation's end"))
}

pub(crate) unsafe extern "C" fn create(
    context: ze_context_handle_t,
    _: ze_device_handle_t,
    queue: *const ze_command_queue_desc_t,
    to: *mut ze_command_list_handle_t,
) -> ze_result_t {
    assert!((*queue).flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0, "only in-order lists are emulated");
    assert!((*queue).ordinal == COMPUTE_GROUP && (*queue).index == 0, "that queue runs no kernels");
    QUEUES.lock().lists.create(List { context: context.addr(), commands: VecDeque::new() }, to)
}

pub(crate) unsafe extern "C" fn destroy(list: ze_command_list_handle_t) -> ze_result_t {
    assert!(QUEUES.lock().lists.destroy(list.addr()).commands.is_empty(), "a list is destroyed with work queued");
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn synchronize(list: ze_command_list_handle_t, _timeout: u64) -> ze_result_t {
    let mut queues = QUEUES.lock();
    while queues.step(list.addr()) {}
    queues.status()
}

pub(crate) unsafe extern "C" fn copy(
    list: ze_command_list_handle_t,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    signal: ze_event_handle_t,
    count: u32,
    waits: *mut ze_event_handle_t,
) -> ze_result_t {
    let (to, from) = (to as usize, from as usize);
    assert!(to.abs_diff(from) >= bytes, "the ranges of a copy overlap");
    let memory: Vec<_> = [to, from].into_iter().filter_map(|address| holder(address, bytes)).collect();
    let action = infallible(move || ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes));
    append(list, (signal, count, waits), &memory, None, action)
}

pub(crate) unsafe extern "C" fn fill(
    list: ze_command_list_handle_t,
    to: *mut c_void,
    pattern: *const c_void,
    pattern_bytes: usize,
    bytes: usize,
    signal: ze_event_handle_t,
    count: u32,
    waits: *mut ze_event_handle_t,
) -> ze_result_t {
    assert_eq!(pattern_bytes, 1, "only patterns of one byte are emulated");
    let (to, byte) = (to as usize, *pattern.cast::<u8>());
    let memory = holder(to, bytes).expect("a fill is outside every allocation");
    append(list, (signal, count, waits), &[memory], None, infallible(move || (to as *mut u8).write_bytes(byte, bytes)))
}

pub(crate) unsafe extern "C" fn launch(
    list: ze_command_list_handle_t,
    kernel: ze_kernel_handle_t,
    groups: *const ze_group_count_t,
    signal: ze_event_handle_t,
    count: u32,
    waits: *mut ze_event_handle_t,
) -> ze_result_t {
    let (memory, action) = modules::launch(kernel, *groups);
    append(list, (signal, count, waits), &memory, Some(kernel.addr()), Box::new(action))
}

pub(crate) unsafe extern "C" fn write_time(
    list: ze_command_list_handle_t,
    to: *mut u64,
    signal: ze_event_handle_t,
    count: u32,
    waits: *mut ze_event_handle_t,
) -> ze_result_t {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    assert!(to.is_aligned(), "a timestamp is not aligned");
    let to = to as usize;
    let memory = holder(to, size_of::<u64>()).expect("a timestamp is outside every allocation");
    let action = move || {
        // The clock wraps just after its first reading.
        let ticks = (START.elapsed().as_secs_f64() * TICKS_PER_SECOND as f64) as u64;
        (to as *mut u64).write(ticks.wrapping_sub(1000) % (1 << TIMESTAMP_BITS));
    };
    append(list, (signal, count, waits), &[memory], None, infallible(action))
}

pub(crate) unsafe extern "C" fn signal(list: ze_command_list_handle_t, event: ze_event_handle_t) -> ze_result_t {
    append(list, (event, 0, ptr::null_mut()), &[], None, infallible(|| ()))
}

pub(crate) unsafe extern "C" fn wait(
    list: ze_command_list_handle_t,
    count: u32,
    events: *mut ze_event_handle_t,
) -> ze_result_t {
    append(list, (ptr::null_mut(), count, events), &[], None, infallible(|| ()))
}

pub(crate) unsafe extern "C" fn create_pool(
    _: ze_context_handle_t,
    pool: *const ze_event_pool_desc_t,
    _: u32,
    _: *mut ze_device_handle_t,
    to: *mut ze_event_pool_handle_t,
) -> ze_result_t {
    assert!((*pool).flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE != 0, "only events that the host sees are emulated");
    QUEUES.lock().pools.create((*pool).count, to)
}

pub(crate) unsafe extern "C" fn destroy_pool(pool: ze_event_pool_handle_t) -> ze_result_t {
    let mut queues = QUEUES.lock();
    queues.pools.destroy(pool.addr());
    assert!(queues.events.0.values().all(|event| event.pool != pool.addr()), "a pool is destroyed before its events");
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn create_event(
    pool: ze_event_pool_handle_t,
    event: *const ze_event_desc_t,
    to: *mut ze_event_handle_t,
) -> ze_result_t {
    let mut queues = QUEUES.lock();
    assert!((*event).index < *queues.pools.get(pool.addr()), "an event's index is past its pool");
    queues.events.create(Event { pool: pool.addr(), ..Event::default() }, to)
}

pub(crate) unsafe extern "C" fn destroy_event(event: ze_event_handle_t) -> ze_result_t {
    let mut queues = QUEUES.lock();
    queues.idle_event(event);
    queues.events.destroy(event.addr());
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn reset_event(event: ze_event_handle_t) -> ze_result_t {
    let mut queues = QUEUES.lock();
    let event = queues.idle_event(event);
    (event.signalled, event.polls) = (false, 0);
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn synchronize_event(handle: ze_event_handle_t, timeout: u64) -> ze_result_t {
    let mut queues = QUEUES.lock();
    let event = queues.events.get(handle.addr());
    event.polls = event.polls.saturating_add(1);
    if timeout == 0 && !event.signalled && event.polls < PATIENCE {
        return ZE_RESULT_NOT_READY;
    }
    queues.reach(handle.addr());
    queues.status()
}
