//! Lists of matrices: the pointer-array form of BatchedGemm.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use polygemm_core::{DType, Error, Result};

use crate::{
    Buffer, Device, Dyn, MatMut, MatRef, Stream, View,
    call::Use,
    runtime::usage::Access,
    view::{
        overlap,
        raw::{Origin, Raw, alignment},
    },
};

/// Matrices for reading that have one type, shape and pair of strides, with their addresses in an array on the device.
///
/// Making a list uploads that array. Calls that use the list then allocate nothing.
pub struct MatList<'a>(pub(super) Entries<'a>);

/// Matrices for writing, as in a [`MatList`]. No two of them overlap.
pub struct MatListMut<'a>(pub(super) Entries<'a>);

impl<'a> MatList<'a> {
    /// A list of views without batch axes. They may repeat.
    pub fn new<T>(stream: &Stream, views: impl IntoIterator<Item = MatRef<'a, T>>) -> Result<Self> {
        Entries::new(stream, views.into_iter().map(|view| view.raw).collect(), Access::Read).map(Self)
    }

    /// A list whose addresses are already in a device array, as cuBLAS's batched calls take them.
    ///
    /// # Safety
    ///
    /// See [`ListDescription`].
    pub unsafe fn from_raw(device: &'a Device, list: &ListDescription) -> Result<Self> {
        // SAFETY: the contract is the caller's.
        unsafe { Entries::from_raw::<false>(device, list) }.map(Self)
    }
}

impl<'a> MatListMut<'a> {
    /// A list of views without batch axes.
    pub fn new<T>(stream: &Stream, views: impl IntoIterator<Item = MatMut<'a, T>>) -> Result<Self> {
        let entries = Entries::new(stream, views.into_iter().map(|view| view.raw).collect(), Access::Write)?;
        for (index, &(address, position)) in entries.sorted.iter().enumerate().filter(|_| entries.foreign) {
            if let Some(other) = entries.find(&entries.at(address), 0..index) {
                return Err(Error::Overlap {
                    operand: "out",
                    other: format!("itself, in entries {other} and {position}"),
                });
            }
        }
        Ok(Self(entries))
    }

    /// A list whose addresses are already in a device array, as cuBLAS's batched calls take them.
    ///
    /// # Safety
    ///
    /// See [`ListDescription`]. Nor does any entry overlap another, or another operand of a call: that cannot be checked.
    pub unsafe fn from_raw(device: &'a Device, list: &ListDescription) -> Result<Self> {
        // SAFETY: the contract is the caller's.
        unsafe { Entries::from_raw::<true>(device, list) }.map(Self)
    }
}

/// A device array of matrices' addresses. The array and every matrix must be valid as for [`View::from_raw`].
#[derive(Clone, Copy, Debug)]
pub struct ListDescription {
    /// The array, in device memory.
    pub pointers: *const *const c_void,
    /// The number of matrices.
    pub len: usize,
    /// Their element type.
    pub dtype: DType,
    /// Their rows and columns.
    pub shape: [usize; 2],
    /// Their row and column strides.
    pub strides: [isize; 2],
    /// A number of bytes that divides every address. The element's size always does; 16 allows the fastest kernels.
    pub align: usize,
}

pub(super) struct Entries<'a> {
    /// Tells this list from all others, so that a check between two lists is done once.
    id: u64,
    /// The lists that this one was last found to be apart from.
    apart: [AtomicU64; 2],
    /// The first entry; for a foreign array, a view with the entries' layout at the array's address.
    first: Option<Raw<'a>>,
    len: usize,
    array: Option<Buffer<u64>>,
    pub(super) align: u32,
    /// Whether any entry is foreign, and so may overlap without the compiler's objection.
    foreign: bool,
    /// The entries' addresses in rising order, each with its position in the list.
    sorted: Vec<(usize, usize)>,
    pub(super) uses: Vec<Use<'a>>,
}

impl<'a> Entries<'a> {
    fn empty() -> Self {
        let (id, apart) = (super::new_id(), Default::default());
        Self {
            id,
            apart,
            first: None,
            len: 0,
            array: None,
            align: 1,
            foreign: false,
            sorted: Vec::new(),
            uses: Vec::new(),
        }
    }

    fn new(stream: &Stream, views: Vec<Raw<'a>>, access: Access) -> Result<Self> {
        let Some(&first) = views.first() else { return Ok(Self::empty()) };
        for (position, view) in views.iter().enumerate() {
            view.check_device("list", stream.device())?;
            if view.shape[..2] != [1, 1]
                || (view.dtype, view.shape, view.strides) != (first.dtype, first.shape, first.strides)
            {
                let show = |view: &Raw<'_>| {
                    format!("{} {:?} with strides {:?}", view.dtype, view.trimmed_shape(), &view.strides[2..])
                };
                let reason = format!(
                    "entries must be single matrices of one layout, but 0 is {} and {position} is {}",
                    show(&first),
                    show(view)
                );
                return Err(Error::invalid("list", reason));
            }
        }
        let addresses: Vec<_> = views.iter().map(|view| view.pointer.expose_provenance() as u64).collect();
        let mut sorted: Vec<_> = views.iter().map(|view| view.pointer.addr()).zip(0..).collect();
        sorted.sort_unstable();
        let mut uses: Vec<_> = views.iter().filter_map(|view| Some((Some(view.allocation()?), access))).collect();
        uses.sort_unstable_by_key(|(allocation, _)| allocation.map(Arc::as_ptr));
        uses.dedup_by_key(|(allocation, _)| allocation.map(Arc::as_ptr));
        Ok(Self {
            first: Some(first),
            len: views.len(),
            array: Some(stream.upload(&addresses)?),
            align: alignment(sorted.iter().fold(0, |bits, (address, _)| bits | address)),
            foreign: views.iter().any(|view| matches!(view.origin, Origin::Foreign(_))),
            sorted,
            uses,
            ..Self::empty()
        })
    }

    unsafe fn from_raw<const WRITE: bool>(device: &'a Device, list: &ListDescription) -> Result<Self> {
        let &ListDescription { pointers, len, dtype, shape, strides, align } = list;
        if len == 0 {
            return Ok(Self::empty());
        }
        if !pointers.is_aligned()
            || len.checked_mul(shape[0].saturating_mul(shape[1]).max(1)).is_none_or(|size| size >> 60 != 0)
        {
            return Err(Error::invalid(
                "list",
                format!("there can be no array of {len} such matrices at {pointers:?}"),
            ));
        }
        // SAFETY: the view only checks and carries the layout; nothing is reached through it.
        let first = unsafe { View::<Dyn, WRITE>::from_raw(device, dtype, pointers.cast(), shape, strides) }?.raw;
        Ok(Self { first: Some(first), len, align: alignment(align.max(1)).max(dtype.size() as u32), ..Self::empty() })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn at(&self, address: usize) -> Raw<'a> {
        let first = self.first.expect("only a list with entries has addresses");
        Raw { pointer: first.pointer.with_addr(address), ..first }
    }

    /// The pointer array as an operand: see [`Operand`](super::product::Operand). The list is not empty.
    pub(super) fn view(&self) -> Raw<'_> {
        let mut view = self.first.expect("an empty list never becomes an operand");
        view.shape[1] = self.len;
        if let Some(array) = &self.array {
            (view.origin, view.pointer) = (Origin::Buffer(&array.allocation), array.as_ptr().cast());
        }
        view
    }

    /// The position of an entry that shares a byte with `view`, among a range of the sorted entries.
    fn find(&self, view: &Raw<'_>, among: Range<usize>) -> Option<usize> {
        let (own, other, sorted) = (self.first?.reach(), view.reach(), &self.sorted[among]);
        let start = sorted.partition_point(|&(address, _)| {
            address.wrapping_add_signed(own.end) <= view.pointer.addr().wrapping_add_signed(other.start)
        });
        let mut near = sorted[start..].iter().take_while(|(address, _)| {
            address.wrapping_add_signed(own.start) < view.pointer.addr().wrapping_add_signed(other.end)
        });
        near.find(|(address, _)| overlap::between(&self.at(*address), view)).map(|&(_, position)| position)
    }

    fn refuse(&self, name: &str, view: &Raw<'_>) -> Result<()> {
        let position = self.find(view, 0..self.sorted.len());
        position.map_or(Ok(()), |position| {
            Err(Error::Overlap { operand: "out", other: format!("`{name}`, in entry {position}") })
        })
    }

    /// Refuses a view that shares a byte with an entry of this output list.
    pub(super) fn check_apart(&self, name: &str, view: &Raw<'_>) -> Result<()> {
        if self.foreign || matches!(view.origin, Origin::Foreign(_)) { self.refuse(name, view) } else { Ok(()) }
    }

    /// Refuses lists with an entry that shares a byte with an entry of this output list.
    pub(super) fn check_apart_from_lists(&self, lists: [(&str, &Entries<'_>); 2]) -> Result<()> {
        for ((name, list), apart) in lists.into_iter().zip(&self.apart) {
            if (self.foreign || list.foreign) && apart.load(Ordering::Relaxed) != list.id {
                list.sorted.iter().try_for_each(|&(address, _)| self.refuse(name, &list.at(address)))?;
                apart.store(list.id, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}
