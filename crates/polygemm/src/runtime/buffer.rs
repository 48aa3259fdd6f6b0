//! Device memory, and moving data to and from it.

use std::{fmt, marker::PhantomData, ops::Range, slice, sync::Arc};

use bytemuck::Pod;
use polygemm_core::{Direction, Error, MemoryKind, Result};

use super::{
    device::Device,
    link::invoke,
    stream::Stream,
    usage::{Access, Allocation, ordered},
};
use crate::ops::check_home;

/// An array on a device, aligned to 64 bytes or more.
///
/// It may be used on any stream of its device and dropped at any time: uses are put in order across streams, and the
/// memory is freed after the last one.
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// The device address, for one's own kernels. Their uses are not tracked: queue them on the stream that made the
    /// buffer, or order them with events.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.allocation.memory.cast()
    }

    /// The same memory as elements of another type. Bytes that do not make a whole element are left out.
    pub fn cast<U: Pod>(self) -> Buffer<U> {
        const { assert!(size_of::<U>() > 0 && align_of::<U>() <= 64) };
        Buffer { len: self.len * size_of::<T>() / size_of::<U>(), allocation: self.allocation, element: PhantomData }
    }

    fn settle(&self) -> Result<()> {
        if self.allocation.kind != MemoryKind::Pinned && !self.device().has_host_memory() {
            return Err(Error::invalid("buffer", format!("it is in the memory of {}, not the host's", self.device())));
        }
        if Arc::strong_count(&self.allocation) > 1 {
            return Err(Error::invalid("buffer", "a graph holds it and could change it; copy it with `Stream::read`"));
        }
        self.allocation.settle()
    }

    /// Waits for the queued uses of a pinned or CPU buffer, and lends its contents.
    pub fn host(&self) -> Result<&[T]> {
        self.settle()?;
        // SAFETY: the host can address the memory, nothing is queued on it, and a write would need `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Waits for the queued uses of a pinned or CPU buffer, and lends its contents for writing.
    pub fn host_mut(&mut self) -> Result<&mut [T]> {
        self.settle()?;
        // SAFETY: the host can address the memory, nothing is queued on it, and the borrow is exclusive.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len) })
    }

    /// The address of `len` elements from `offset`, for a copy on `stream`.
    fn part(&self, operand: &'static str, stream: &Stream, offset: usize, len: usize) -> Result<*mut u8> {
        check_home(operand, self.device(), stream)?;
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::invalid(
                operand,
                format!("{len} elements from {offset} do not fit in a buffer of {}", self.len),
            ));
        }
        Ok(self.as_ptr().wrapping_add(offset).cast())
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} on {}", self.len, std::any::type_name::<T>(), self.device())
    }
}

impl Stream {
    fn allocate<T: Pod>(&self, kind: MemoryKind, len: usize) -> Result<Buffer<T>> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 64) };
        let overflow =
            || Error::OutOfMemory(format!("{len} elements of {} bytes overflow the address space", size_of::<T>()));
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(overflow)?;
        Ok(Buffer { allocation: Allocation::new(self, kind, bytes)?, len, element: PhantomData })
    }

    /// A buffer that holds whatever was in the memory before.
    ///
    /// # Safety
    ///
    /// No element is read before it has been written.
    pub unsafe fn uninitialized<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.allocate(MemoryKind::Device, len)
    }

    /// A buffer of zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(MemoryKind::Device, len)?;
        self.fill(&mut buffer, 0)?;
        Ok(buffer)
    }

    /// A buffer of zeros in pinned host memory, which both [`Buffer::host`] and the device can reach.
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.allocate::<T>(MemoryKind::Pinned, len)?;
        // SAFETY: pinned memory is the host's, and nothing is queued on it yet.
        unsafe { buffer.as_ptr().write_bytes(0, len) };
        Ok(buffer)
    }

    /// A buffer with a copy of `data`.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(MemoryKind::Device, data.len())?;
        self.write(&mut buffer, 0, data)?;
        Ok(buffer)
    }

    /// A buffer's contents, after all that is queued on it.
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let no_room = |()| Error::OutOfMemory(format!("the host has no room for {buffer:?}"));
        let mut data = bytemuck::try_zeroed_vec(buffer.len).map_err(no_room)?;
        self.read(buffer, 0, &mut data)?;
        Ok(data)
    }

    /// Copies `data` into a buffer from element `offset` on, and waits for the copy.
    pub fn write<T: Pod>(&self, buffer: &mut Buffer<T>, offset: usize, data: &[T]) -> Result<()> {
        let to = buffer.part("buffer", self, offset, data.len())?;
        // SAFETY: both ranges hold the data's bytes, and the exclusive borrow keeps them apart.
        ordered(&self.queue, [(&buffer.allocation, Access::Write)].into_iter(), || unsafe {
            self.write_raw(to, bytemuck::cast_slice(data))
        })
    }

    /// Copies a buffer from element `offset` on into `data`, and waits as [`synchronize`](Self::synchronize) does.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>, offset: usize, data: &mut [T]) -> Result<()> {
        let from = buffer.part("buffer", self, offset, data.len())?;
        // SAFETY: both ranges hold the data's bytes, and the exclusive borrow keeps them apart.
        ordered(&self.queue, [(&buffer.allocation, Access::Read)].into_iter(), || unsafe {
            self.read_raw(from, bytemuck::cast_slice_mut(data))
        })
    }

    /// Queues a copy of a range of one buffer into another, from element `offset` on. Either may be pinned.
    pub fn copy<T: Pod>(&self, from: &Buffer<T>, range: Range<usize>, to: &mut Buffer<T>, offset: usize) -> Result<()> {
        let source = from.part("from", self, range.start, range.len())?;
        let target = to.part("to", self, offset, range.len())?;
        let uses = [(&from.allocation, Access::Read), (&to.allocation, Access::Write)];
        // SAFETY: both ranges are in bounds, in different buffers, which are freed in stream order.
        ordered(&self.queue, uses.into_iter(), || unsafe {
            self.copy_raw(source, target, range.len() * size_of::<T>())
        })
    }

    /// Queues the setting of every byte of a buffer to `byte`.
    pub fn fill<T: Pod>(&self, buffer: &mut Buffer<T>, byte: u8) -> Result<()> {
        let (to, bytes) = (buffer.part("buffer", self, 0, buffer.len)?, buffer.len * size_of::<T>());
        let (link, stream) = (&self.queue.link, self.queue.handle);
        // SAFETY: every range lies inside the buffer, which is freed in stream order.
        ordered(&self.queue, [(&buffer.allocation, Access::Write)].into_iter(), || unsafe {
            if link.table.fill.is_some() && bytes > 0 {
                return invoke!(link, fill(stream, to, byte, bytes));
            }
            let chunk = vec![byte; bytes.clamp(1, 1 << 20)];
            (0..bytes)
                .step_by(chunk.len())
                .try_for_each(|at| self.write_raw(to.wrapping_add(at), &chunk[..chunk.len().min(bytes - at)]))
        })
    }

    /// Copies `data` to a device address, and waits for the copy.
    ///
    /// # Safety
    ///
    /// `to` is valid on this device for that many bytes, and no other stream is using them.
    pub unsafe fn write_raw(&self, to: *mut u8, data: &[u8]) -> Result<()> {
        self.refuse_capture("copy host memory on")?;
        // SAFETY: the caller vouches for `to`, and the copy is over before `data` is released.
        unsafe { self.queue_copy(Direction::Upload, to, data.as_ptr(), data.len()) }.and(self.queue.synchronize())
    }

    /// Copies from a device address into `data`, and waits for the copy.
    ///
    /// # Safety
    ///
    /// `from` is valid on this device for that many bytes, and no other stream is writing them.
    pub unsafe fn read_raw(&self, from: *const u8, data: &mut [u8]) -> Result<()> {
        self.refuse_capture("copy host memory on")?;
        // SAFETY: the caller vouches for `from`, and the copy is over before `data` is released.
        unsafe { self.queue_copy(Direction::Download, data.as_mut_ptr(), from, data.len()) }.and(self.synchronize())
    }

    /// Queues a copy between two device addresses.
    ///
    /// # Safety
    ///
    /// The ranges are disjoint, valid on this device until the stream has passed the copy, and free of conflicting uses.
    pub unsafe fn copy_raw(&self, from: *const u8, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { self.queue_copy(Direction::Within, to, from, bytes) }
    }

    unsafe fn queue_copy(&self, direction: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the stream is live, and the caller vouches for the ranges.
        unsafe { invoke!(self.queue.link, copy(self.queue.handle, direction as u32, to, from, bytes)) }
    }
}
