//! An operand on a device, with guard bands around it and in its gaps.

use std::ops::Range;

use polygemm::Stream;

use crate::{
    Fault, Session,
    check::require,
    layout::{Layout, VECTOR_BYTES, rows},
    memory::Memory,
    number::{load, store},
};

/// Bits that are NaN in every floating-point type.
pub(crate) const NAN: u64 = u64::MAX;
/// Bits that are a finite number in every type, and no likely result. Adding to them changes them, unlike NaN.
pub(crate) const CANARY: u64 = 0x3535_3535_3535_3535;

/// Gaps longer than this are not filled, so that an operand can span gigabytes and still be cheap.
const LONGEST_GAP: usize = 128 << 10;

/// A range of the memory that is filled and checked.
struct Piece {
    /// Byte offsets from the first element.
    range: Range<isize>,
    /// Where it starts in an image.
    start: usize,
}

/// An operand's memory, and what was put there. An image is the bytes of all pieces, one after another.
pub(crate) struct Tensor {
    name: &'static str,
    pub(crate) layout: Layout,
    memory: Memory,
    /// How far into the memory the first element is.
    origin: usize,
    pieces: Vec<Piece>,
    original: Vec<u8>,
}

/// The ranges of byte offsets that hold a layout's elements, each widened by `band` but kept inside `bounds`.
fn pieces(layout: &Layout, band: isize, bounds: Range<isize>) -> Vec<Piece> {
    let size = layout.dtype.size();
    let mut axes: Vec<_> =
        layout.stored().into_iter().zip(layout.strides.map(|stride| stride.unsigned_abs() * size)).collect();
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let (mut starts, mut run) = (vec![layout.reach().start], size);
    for (len, stride) in axes.into_iter().filter(|_| !layout.reach().is_empty()) {
        if stride <= run + LONGEST_GAP {
            run += (len - 1) * stride;
        } else {
            starts =
                (0..len).flat_map(|index| starts.iter().map(move |start| start + (index * stride) as isize)).collect();
        }
    }
    starts.sort_unstable();
    let mut pieces: Vec<Piece> = Vec::new();
    for start in starts {
        let range = (start - band).max(bounds.start)..(start + run as isize + band).min(bounds.end);
        match pieces.last_mut() {
            Some(last) if last.range.end >= range.start => last.range.end = range.end,
            last => {
                let start = last.map_or(0, |last| last.start + last.range.len());
                pieces.push(Piece { range, start });
            }
        }
    }
    pieces
}

impl Tensor {
    /// Puts an operand on the device. `bits` gives each element, and `filler` the elements around and between them.
    ///
    /// On the host, the operand lies against a no-access page: the one after it, or with `low` the one before it.
    pub(crate) fn new(
        session: &Session<'_>,
        name: &'static str,
        layout: Layout,
        (filler, low): (u64, bool),
        bits: &dyn Fn([usize; 4]) -> u64,
    ) -> Result<Self, Fault> {
        let (reach, size) = (layout.reach(), layout.dtype.size());
        // A kernel that runs past the last row lands within two lines of the end.
        let line = layout.strides[2].unsigned_abs().max(layout.strides[3].unsigned_abs()) * size;
        let band = (2 * line).clamp(256, LONGEST_GAP / 2).next_multiple_of(256);
        let outside = if session.tight { 0 } else { band };
        let memory = Memory::new(session.stream, layout.misalignment + reach.len() + 2 * outside)?;
        let bytes = memory.extent().1;
        let lowest = layout.misalignment
            + match (Memory::is_fenced(session.stream), low) {
                (false, _) => outside,
                (true, true) => 0,
                (true, false) => (bytes - reach.len() - layout.misalignment) / VECTOR_BYTES * VECTOR_BYTES,
            };
        let origin = lowest as isize - reach.start;
        let pieces = pieces(&layout, band as isize, -origin..bytes as isize - origin);
        let original =
            filler.to_le_bytes()[..size].repeat(pieces.iter().map(|piece| piece.range.len()).sum::<usize>() / size);

        let mut this = Self { name, layout, memory, origin: origin as usize, pieces, original };
        let shape = layout.stored();
        for [outer, inner, row] in rows(shape) {
            for col in 0..shape[3] {
                let at = this.position([outer, inner, row, col]);
                store(layout.dtype, &mut this.original[at..], bits([outer, inner, row, col]));
            }
        }
        this.reset(session.stream)?;
        Ok(this)
    }

    /// The address of the first element.
    pub(crate) fn first(&self) -> *mut u8 {
        self.memory.extent().0.wrapping_add(self.origin)
    }

    /// Where an element is in an image.
    fn position(&self, index: [usize; 4]) -> usize {
        let offset = self.layout.offset(index);
        let piece = match &self.pieces[..] {
            [only] => only,
            pieces => &pieces[pieces.partition_point(|piece| piece.range.end <= offset)],
        };
        piece.start + (offset - piece.range.start) as usize
    }

    /// Puts the original contents back.
    pub(crate) fn reset(&self, stream: &Stream) -> Result<(), Fault> {
        for Piece { range, start } in &self.pieces {
            // SAFETY: the piece is inside the memory, and the check has waited for its other streams.
            unsafe {
                stream.write_raw(self.first().wrapping_offset(range.start), &self.original[*start..][..range.len()])
            }?;
        }
        Ok(())
    }

    /// The image of what is there once the stream's work is done.
    pub(crate) fn download(&self, stream: &Stream) -> Result<Vec<u8>, Fault> {
        let mut image = vec![0; self.original.len()];
        for Piece { range, start } in &self.pieces {
            // SAFETY: the piece is inside the memory, and the check has waited for its other streams.
            unsafe { stream.read_raw(self.first().wrapping_offset(range.start), &mut image[*start..][..range.len()]) }?;
        }
        Ok(image)
    }

    /// The byte offset, from the first element, of the first difference between two images.
    pub(crate) fn difference(&self, one: &[u8], other: &[u8]) -> Option<isize> {
        let at = (one != other).then(|| one.iter().zip(other).take_while(|(a, b)| a == b).count())?;
        let piece = &self.pieces[self.pieces.partition_point(|piece| piece.start <= at) - 1];
        Some(piece.range.start + (at - piece.start) as isize)
    }

    /// Fails if anything was written to an operand that is only to be read. It is then put right for the next kernel.
    pub(crate) fn check_unchanged(&self, stream: &Stream) -> Result<(), Fault> {
        let Some(offset) = self.difference(&self.download(stream)?, &self.original) else { return Ok(()) };
        self.reset(stream)?;
        Err(Fault::Wrong(format!("`{}` is only to be read, but byte {offset} from its start was written", self.name)))
    }

    /// Fails unless `judge` accepts the bits of every element of an output's image, and nothing else was written.
    ///
    /// `judge` answers with nothing, or with what it found and what it expected.
    pub(crate) fn check_output(
        &self,
        image: &[u8],
        judge: &mut dyn FnMut([usize; 4], u64) -> Option<[String; 2]>,
    ) -> Result<(), Fault> {
        let (Layout { dtype, shape, .. }, name) = (self.layout, self.name);
        let (mut rest, mut first, mut wrong) = (image.to_vec(), None, 0usize);
        let (mut least, mut most) = ([usize::MAX; 4], [0; 4]);
        for [outer, inner, row] in rows(shape) {
            for col in 0..shape[3] {
                let index = [outer, inner, row, col];
                let at = self.position(index);
                let (bits, original) = (load(dtype, &image[at..]), load(dtype, &self.original[at..]));
                store(dtype, &mut rest[at..], original);
                if let Some(values) = judge(index, bits) {
                    first.get_or_insert((index, values, bits == original));
                    wrong += 1;
                    least = std::array::from_fn(|axis| least[axis].min(index[axis]));
                    most = std::array::from_fn(|axis| most[axis].max(index[axis]));
                }
            }
        }
        if let Some((index, [found, expected], untouched)) = first {
            let axes = shape[..2].iter().take_while(|&&len| len == 1).count();
            return Err(Fault::Wrong(format!(
                "{name}{:?} is {found}{}, expected {expected}; {wrong} of {} elements are wrong, from {:?} to {:?}",
                &index[axes..],
                if untouched { " (as before the call)" } else { "" },
                shape.iter().product::<usize>(),
                &least[axes..],
                &most[axes..],
            )));
        }
        let stray = self.difference(&rest, &self.original).map(|offset| offset.div_euclid(dtype.size() as isize));
        require!(
            stray.is_none(),
            "memory outside `{name}` was written, {} elements from its first (shape {shape:?}, strides {:?})",
            stray.unwrap_or_default(),
            self.layout.strides
        );
        Ok(())
    }

    /// Fails unless a repeated run left the same image.
    pub(crate) fn check_repeat(&self, first: &[u8], second: &[u8]) -> Result<(), Fault> {
        if first == second {
            return Ok(());
        }
        let dtype = self.layout.dtype;
        let mut same = |index, bits| {
            let before = load(dtype, &first[self.position(index)..]);
            (bits != before).then(|| [bits, before].map(|bits| crate::number::decode(dtype, bits).to_string()))
        };
        self.check_output(second, &mut same).map_err(|fault| fault.during("a second run gave other bits"))
    }
}
