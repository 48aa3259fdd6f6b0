//! What a view can be made of.

use bytemuck::Pod;

use super::raw::Origin;
use crate::Buffer;

/// Borrowed bytes. Nothing outside this crate can make one, which seals the traits below.
pub struct Region<'a> {
    pub(super) origin: Origin<'a>,
    pub(super) start: *mut u8,
    pub(super) bytes: usize,
}

/// A [`Buffer`]; or a slice, array or vector, which only the CPU takes.
pub trait Storage {
    /// The element type.
    type Element: Pod;

    #[doc(hidden)]
    fn region(&self) -> Region<'_>;
}

/// [`Storage`] that can be written.
pub trait StorageMut: Storage {
    #[doc(hidden)]
    fn region_mut(&mut self) -> RegionMut<'_>;
}

/// Exclusively borrowed bytes. It is a type of its own so that no outside code can pass shared bytes off as these.
pub struct RegionMut<'a>(pub(super) Region<'a>);

impl<'a> From<RegionMut<'a>> for Region<'a> {
    #[inline]
    fn from(exclusive: RegionMut<'a>) -> Self {
        exclusive.0
    }
}

impl<T: Pod> Storage for Buffer<T> {
    type Element = T;

    #[inline]
    fn region(&self) -> Region<'_> {
        Region {
            origin: Origin::Buffer(&self.allocation),
            start: self.as_ptr().cast(),
            bytes: self.len() * size_of::<T>(),
        }
    }
}

impl<T: Pod> StorageMut for Buffer<T> {
    #[inline]
    fn region_mut(&mut self) -> RegionMut<'_> {
        RegionMut(self.region())
    }
}

macro_rules! host_storage {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Pod, $($generics)*> Storage for $type {
            type Element = T;

            #[inline]
            fn region(&self) -> Region<'_> {
                Region { origin: Origin::Host, start: self.as_ptr().cast_mut().cast(), bytes: size_of_val(&self[..]) }
            }
        }

        impl<T: Pod, $($generics)*> StorageMut for $type {
            #[inline]
            fn region_mut(&mut self) -> RegionMut<'_> {
                let bytes = size_of_val(&self[..]);
                RegionMut(Region { origin: Origin::Host, start: self.as_mut_ptr().cast(), bytes })
            }
        }
    )*};
}
host_storage!([] [T], [] Vec<T>, [const N: usize] [T; N]);
