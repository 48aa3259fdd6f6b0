//! Running a kernel, with a fibre for each lane of a block.
//!
//! A wave runs alone until it reaches a barrier, and the order of waves and lanes keeps turning round. So a missing
//! barrier shows as a wrong result every time.

use std::{ffi::c_void, mem::ManuallyDrop, ptr};

use corosensei::{Coroutine, CoroutineResult, Yielder, stack::DefaultStack};

use crate::units::Unit;

const STACK_BYTES: usize = 128 << 10;

/// What a lane waits at: a barrier, or a matrix instruction with its operands.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Meeting {
    pub(crate) kind: u32,
    pub(crate) first: *const u16,
    pub(crate) second: *const u16,
    pub(crate) sums: *mut f32,
}

impl Meeting {
    const BARRIER: u32 = 0;
    pub(crate) const F16: u32 = 1;
    /// Stands for the meeting of a lane that has left the kernel.
    const END: Self = Self { kind: u32::MAX, first: ptr::null(), second: ptr::null(), sums: ptr::null_mut() };
}

#[repr(C)]
pub(crate) struct Lane {
    thread: u32,
    block: u32,
    blocks: u32,
    fibre: *const Yielder<(), Meeting>,
    meet: unsafe extern "C" fn(*const Yielder<(), Meeting>, &Meeting),
}

/// A compiled kernel's account of itself.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Entry {
    pub(crate) threads: usize,
    pub(crate) parameter_bytes: usize,
    shared: usize,
    shared_end: usize,
    run: unsafe extern "C" fn(*const c_void),
}

impl Entry {
    pub(crate) fn shared_bytes(&self) -> usize {
        self.shared_end - self.shared
    }
}

/// A kernel that is loaded on a device.
#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) entry: Entry,
    /// The address of its library's [`Lane`].
    pub(crate) lane: usize,
    pub(crate) device: usize,
    pub(crate) wave: usize,
    pub(crate) unit: Option<Unit>,
}

/// Dropping a fibre that stopped inside a kernel would unwind through it.
type Fibre = ManuallyDrop<Coroutine<(), Meeting, (), DefaultStack>>;

/// What runs the blocks, one at a time.
#[derive(Default)]
pub(crate) struct Processor {
    stacks: Vec<DefaultStack>,
    backwards: bool,
}

unsafe extern "C" fn meet(fibre: *const Yielder<(), Meeting>, meeting: &Meeting) {
    // SAFETY: the kernel passes back the fibre that it is running on.
    unsafe { &*fibre }.suspend(*meeting);
}

impl Processor {
    /// Runs a launch.
    ///
    /// # Safety
    ///
    /// `parameter` is the kernel's, and no other thread runs a kernel.
    pub(crate) unsafe fn run(
        &mut self,
        function: Function,
        blocks: u32,
        threads: u32,
        parameter: *const c_void,
    ) -> Result<(), &'static str> {
        let Function { entry, lane, .. } = function;
        for block in 0..blocks {
            if entry.shared_bytes() > 0 {
                // SAFETY: this is the kernel's shared memory. Ones are NaN in every floating-point type.
                unsafe { ptr::write_bytes(entry.shared as *mut u8, 0xff, entry.shared_bytes()) };
            }
            let start = |thread| {
                let stack =
                    self.stacks.pop().unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("room for a stack"));
                // SAFETY: the contract is the caller's.
                ManuallyDrop::new(Coroutine::with_stack(stack, move |fibre, ()| unsafe {
                    (lane as *mut Lane).write(Lane { thread, block, blocks, fibre, meet });
                    (entry.run)(parameter);
                }))
            };
            let mut fibres: Vec<_> = (0..threads).map(start).collect();
            self.backwards = !self.backwards;
            self.run_block(&function, &mut fibres)?;
            self.stacks.extend(fibres.into_iter().map(|fibre| ManuallyDrop::into_inner(fibre).into_stack()));
        }
        Ok(())
    }

    fn in_turn(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let backwards = self.backwards;
        (0..count).map(move |index| if backwards { count - 1 - index } else { index })
    }

    fn run_block(&self, function: &Function, fibres: &mut [Fibre]) -> Result<(), &'static str> {
        let mut waves: Vec<_> = fibres.chunks_mut(function.wave).collect();
        loop {
            let mut ended = 0;
            for wave in self.in_turn(waves.len()) {
                ended += usize::from(self.run_wave(function, waves[wave])?);
            }
            match ended {
                0 => {}
                all if all == waves.len() => return Ok(()),
                _ => return Err("some waves left the kernel while others wait at a barrier"),
            }
        }
    }

    /// Runs a wave up to the next barrier. It tells whether the wave left the kernel instead.
    fn run_wave(&self, function: &Function, fibres: &mut [Fibre]) -> Result<bool, &'static str> {
        let meetings = &mut [Meeting::END; 64][..fibres.len()];
        loop {
            for lane in self.in_turn(fibres.len()) {
                meetings[lane] = match fibres[lane].resume(()) {
                    CoroutineResult::Yield(meeting) => meeting,
                    CoroutineResult::Return(()) => Meeting::END,
                };
            }
            let kind = meetings[0].kind;
            if meetings.iter().any(|meeting| meeting.kind != kind) {
                return Err("only some lanes of a wave came to a barrier or a matrix instruction");
            }
            if kind == Meeting::BARRIER || kind == Meeting::END.kind {
                return Ok(kind != Meeting::BARRIER);
            }
            let unit = function.unit.filter(|_| fibres.len() == function.wave);
            // SAFETY: the kernel was compiled with this unit's builtins.
            unsafe { unit.ok_or("a matrix instruction needs a whole wave")?.multiply(meetings) }?;
        }
    }
}
