//! CacheLookup.

use std::ptr;

use polygemm_core::{
    DType, Error, Result,
    ops::{LookupArgs, LookupProblem, MAX_WAYS, NoStructure, size_tag},
};

use super::check_apart;
use crate::{
    MatMut, MatRef, Stream,
    call::{Lower, Step, Visitor},
    runtime::usage::Access,
    view::raw::{COLS, ROWS, Raw},
};

/// Finds keys in a set-associative cache's tags, as FBGEMM's `lxu_cache_lookup` does. Run it through [`Call`](crate::Call).
///
/// A key's set is its MurmurHash3 finaliser modulo the number of sets. Its result is `set * ways + way` for the lowest
/// way that holds it, else -1. A key of -1 never matches an empty way.
///
/// ```
/// use polygemm::{CacheLookup, Call, Device, MatMut, MatRef};
///
/// let (keys, tags, mut slots) = ([5i64, 7, 2], [1i64, 5, 3, 2], [0i32; 3]);
/// CacheLookup::new(MatRef::new(&keys, [3])?, MatRef::new(&tags, [4, 1])?, MatMut::new(&mut slots, [3])?)
///     .run(&Device::open("cpu")?.stream())?;
/// assert_eq!(slots, [1, -1, 3]);
/// # Ok::<(), polygemm::Error>(())
/// ```
#[must_use = "a lookup does nothing until it is run"]
pub struct CacheLookup<'a> {
    keys: Raw<'a>,
    tags: Raw<'a>,
    out: Raw<'a>,
    invalid_index: i64,
    misses: Option<Raw<'a>>,
    limit: Option<Raw<'a>>,
}

impl<'a> CacheLookup<'a> {
    /// Looks up a vector of i32 or i64 `keys` in i64 `tags` of shape `[sets, ways]`, into a vector of i32.
    ///
    /// An empty way holds -1. There are 1 to 128 ways, at least one set, and fewer than 2^31 ways in all.
    #[inline]
    pub fn new<K, T, O>(keys: MatRef<'a, K>, tags: MatRef<'a, T>, out: MatMut<'a, O>) -> Self {
        Self { keys: keys.raw, tags: tags.raw, out: out.raw, invalid_index: -1, misses: None, limit: None }
    }

    /// The key to skip, which is -1 by default. It gives -1, reads no tags and is not counted as a miss.
    #[inline]
    pub fn invalid_index(self, invalid_index: i64) -> Self {
        Self { invalid_index, ..self }
    }

    /// Adds the number of misses to `counter`, which is one i64.
    #[inline]
    pub fn count_misses<T>(self, counter: MatMut<'a, T>) -> Self {
        Self { misses: Some(counter.raw), ..self }
    }

    /// Looks up only as many leading keys as `count` says, which is one i32. Later results stay untouched.
    #[inline]
    pub fn limit<T>(self, count: MatRef<'a, T>) -> Self {
        Self { limit: Some(count.raw), ..self }
    }
}

/// The stride of a view that is a single vector of `len` elements.
#[inline]
pub(crate) fn single_vector(name: &'static str, view: &Raw<'_>, len: usize) -> Result<i64> {
    if view.shape[0] != 1 || view.shape[1] != 1 {
        return Err(view.wrong_shape(name, [1, 1, 1, len]));
    }
    Ok(if len == 1 { view.vector_stride(name, 1).map(|_| 1)? } else { view.vector_stride(name, len)? })
}

impl Lower for CacheLookup<'_> {
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        let Self { keys, tags, out, invalid_index, misses, limit } = self;
        let operands = [
            ("out", Some(out), &[DType::I32][..], Access::Write),
            ("misses", misses.as_ref(), &[DType::I64], Access::Write),
            ("keys", Some(keys), &[DType::I32, DType::I64], Access::Read),
            ("tags", Some(tags), &[DType::I64], Access::Read),
            ("limit", limit.as_ref(), &[DType::I32], Access::Read),
        ];
        let given = || operands.iter().filter_map(|&(name, view, types, access)| Some((name, view?, types, access)));
        for (index, (name, view, types, access)) in given().enumerate() {
            view.check_type(name, types)?;
            view.check_device(name, stream.device())?;
            if access == Access::Write {
                given()
                    .skip(index + 1)
                    .try_for_each(|(other, source, ..)| check_apart((name, view), (other, source)))?;
            }
        }
        let count = keys.shape[ROWS] * keys.shape[COLS];
        let (key_stride, out_stride) = (single_vector("keys", keys, count)?, single_vector("out", out, count)?);
        for (name, scalar) in [("misses", misses), ("limit", limit)] {
            scalar.as_ref().map(|scalar| single_vector(name, scalar, 1)).transpose()?;
        }
        let (sets, ways) = match tags.shape {
            [1, 1, sets, ways] if ways <= MAX_WAYS as usize && (1..1 << 31).contains(&(sets * ways)) => {
                (sets as u32, ways as u32)
            }
            _ => {
                let rule =
                    format!("[sets, ways] with at least 1 set, 1 to {MAX_WAYS} ways, and fewer than 2^31 ways in all");
                return Err(Error::invalid("tags", format!("shape {:?} is not {rule}", tags.trimmed_shape())));
            }
        };
        if count == 0 {
            return visitor.nothing();
        }

        let (size, capacity) = (size_tag::<LookupProblem>(), count.next_power_of_two() as u64);
        let problem = &LookupProblem {
            size,
            key_type: keys.dtype,
            sets,
            ways,
            capacity,
            key_stride,
            out_stride,
            tags: tags.layout(),
        };
        let address = |view: &Option<Raw<'_>>| view.as_ref().map_or(ptr::null_mut(), |view| view.pointer);
        let args = &LookupArgs {
            size: size_tag::<LookupArgs>(),
            count: count as u64,
            invalid_index: *invalid_index,
            keys: keys.pointer.cast(),
            tags: tags.pointer.cast(),
            out: out.pointer.cast(),
            misses: address(misses).cast(),
            limit: address(limit).cast(),
        };
        let uses = &operands.map(|(_, view, _, access)| (view.and_then(Raw::allocation), access));
        let plans = &stream.device.0.plans;
        visitor.step(
            stream,
            &Step { problem, structure: &NoStructure::NEW, structure_id: 0, args, uses, more_uses: &[], plans },
        )
    }
}
