//! Reading tensors from a safetensors file that nobody has vouched for.
//!
//! The `safetensors` crate wants the whole file in memory, and its errors name no tensor. So only its description of a
//! tensor is used, and each is checked here before any of it is read.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::Path,
};

use polygemm::DType;
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;

use super::Refusal;
use crate::number::{decode, integer, load};

const MOST_HEADER_BYTES: u64 = 8 << 20;
/// The most elements of all tensors of a file. An axis of length 0 counts as 1.
const MOST_ELEMENTS: usize = 1 << 25;

/// An open case file.
pub(super) struct Container {
    file: File,
    /// Where the tensors' bytes start, and how many there are.
    data: (u64, u64),
    /// The tensors that no case has taken yet.
    tensors: BTreeMap<String, Box<RawValue>>,
    elements: usize,
}

impl Container {
    /// Reads the header, and returns its metadata too.
    pub(super) fn open(path: &Path) -> Result<(Self, BTreeMap<String, String>), Refusal> {
        let metadata = path.metadata().map_err(|error| error.to_string())?;
        if !metadata.is_file() {
            return Err("it is not a regular file".into());
        }
        let (mut file, mut prefix) = (File::open(path).map_err(|error| error.to_string())?, [0; 8]);
        file.read_exact(&mut prefix).map_err(|_| "it is too short to be a safetensors file")?;
        let length = u64::from_le_bytes(prefix);
        if length > MOST_HEADER_BYTES {
            return Err(format!(
                "it is no safetensors file, or its header of {length} bytes is above the limit of {MOST_HEADER_BYTES}"
            ));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).map_err(|_| format!("it is cut off inside its header of {length} bytes"))?;
        let mut tensors: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(&header)
            .map_err(|error| format!("its header is not that of a safetensors file: {error}"))?;
        let entries = tensors.remove("__metadata__").ok_or("it has no metadata, and so no cases")?;
        let mut entries: BTreeMap<String, String> = serde_json::from_str(entries.get())
            .map_err(|error| format!("its metadata is not a map of texts: {error}"))?;
        // PyTorch's writers add this entry of their own.
        entries.retain(|name, entry| name != "format" || entry.trim_start().starts_with('{'));
        Ok((
            Self { file, data: (8 + length, metadata.len().saturating_sub(8 + length)), tensors, elements: 0 },
            entries,
        ))
    }

    /// The tensors of a case.
    pub(super) fn operands<'a>(&'a mut self, case: &str) -> Operands<'a> {
        Operands { container: self, prefix: format!("{case}/") }
    }
}

/// The tensors of one case.
pub(crate) struct Operands<'a> {
    container: &'a mut Container,
    prefix: String,
}

fn refuse(name: &str, reason: impl Display) -> Refusal {
    format!("tensor `{name}`: {reason}")
}

fn check_shape(name: &str, found: &[usize], expected: &[usize]) -> Result<(), Refusal> {
    if found == expected {
        Ok(())
    } else {
        Err(refuse(name, format_args!("its shape is {found:?}, but {expected:?} is needed")))
    }
}

impl Operands<'_> {
    fn info(&self, name: &str) -> Result<Option<TensorInfo>, Refusal> {
        let Some(info) = self.container.tensors.get(&format!("{}{name}", self.prefix)) else { return Ok(None) };
        let info: TensorInfo = serde_json::from_str(info.get()).map_err(|error| refuse(name, error))?;
        if info.shape.len() > 4 {
            return Err(refuse(name, format_args!("it has {} axes", info.shape.len())));
        }
        let elements = info.shape.iter().fold(1usize, |size, &len| size.saturating_mul(len.max(1)));
        if elements > MOST_ELEMENTS - self.container.elements {
            let reason = format!("shape {:?} takes the file past the limit of {MOST_ELEMENTS} elements", info.shape);
            return Err(refuse(name, reason));
        }
        Ok(Some(info))
    }

    /// Refuses a tensor of another shape, without reading it.
    pub(super) fn check_shape(&self, name: &str, shape: &[usize]) -> Result<(), Refusal> {
        check_shape(name, &self.info(name)?.ok_or_else(|| refuse(name, "it is missing"))?.shape, shape)
    }

    /// Reads a tensor of one of these types, if the case has it.
    pub(crate) fn optional(&mut self, name: &'static str, types: &[DType]) -> Result<Option<Array>, Refusal> {
        let Some(TensorInfo { dtype, shape, data_offsets: (start, end) }) = self.info(name)? else { return Ok(None) };
        let Container { file, data, tensors, elements } = &mut *self.container;
        tensors.remove(&format!("{}{name}", self.prefix));
        *elements += shape.iter().map(|&len| len.max(1)).product::<usize>();
        let wrong_type = || {
            let names: Vec<_> = types.iter().map(|dtype| dtype.name()).collect();
            refuse(name, format_args!("its type is {dtype}, but {} is needed", names.join(" or ")))
        };
        let dtype = dtype.to_string().parse().ok().filter(|dtype| types.contains(dtype)).ok_or_else(wrong_type)?;
        let needed = shape.iter().product::<usize>() * DType::size(dtype);
        if end.checked_sub(start) != Some(needed) {
            return Err(refuse(
                name,
                format_args!("shape {shape:?} needs {needed} bytes, but it has those from {start} to {end}"),
            ));
        }
        if end as u64 > data.1 {
            return Err(refuse(
                name,
                format_args!("it ends at byte {end} of the data, but the file is cut off at {}", data.1),
            ));
        }
        let mut bytes = vec![0; needed];
        let read = file.seek(SeekFrom::Start(data.0 + start as u64)).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(|error| refuse(name, error))?;
        Ok(Some(Array { name, dtype, shape, bytes }))
    }

    /// Reads a tensor of one of these types.
    pub(crate) fn take(&mut self, name: &'static str, types: &[DType]) -> Result<Array, Refusal> {
        self.optional(name, types)?.ok_or_else(|| refuse(name, "it is missing"))
    }

    /// Refuses a tensor that the op does not take, which may be a misspelt optional one.
    pub(super) fn finish(self) -> Result<(), Refusal> {
        let names =
            self.container.tensors.range(self.prefix.clone()..).map_while(|(name, _)| name.strip_prefix(&self.prefix));
        // A name with a further slash belongs to another case.
        names
            .into_iter()
            .find(|name| !name.contains('/'))
            .map_or(Ok(()), |name| Err(refuse(name, "the op takes no such operand")))
    }
}

/// A tensor that has been read.
pub(crate) struct Array {
    name: &'static str,
    pub(crate) dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Array {
    /// The refusal of this tensor.
    pub(crate) fn refuse(&self, reason: impl Display) -> Refusal {
        refuse(self.name, reason)
    }

    /// Refuses any other shape.
    pub(crate) fn shaped(self, shape: &[usize]) -> Result<Self, Refusal> {
        check_shape(self.name, &self.shape, shape).map(|()| self)
    }

    /// The same elements along one axis.
    pub(super) fn flattened(self) -> Self {
        Self { shape: vec![self.shape.iter().product()], ..self }
    }

    /// The shape, which must have `N` axes.
    pub(crate) fn axes<const N: usize>(&self) -> Result<[usize; N], Refusal> {
        self.shape[..]
            .try_into()
            .map_err(|_| self.refuse(format_args!("its shape is {:?}, but it needs {N} axes", self.shape)))
    }

    /// The batch axis if there is one; and the number of matrices, their rows and their columns.
    pub(super) fn matrices(&self) -> Result<(&[usize], [usize; 3]), Refusal> {
        match self.shape[..] {
            [rows, cols] => Ok((&[], [1, rows, cols])),
            [count, rows, cols] => Ok((&self.shape[..1], [count, rows, cols])),
            _ => Err(self.refuse(format_args!("its shape is {:?}, but it needs 2 or 3 axes", self.shape))),
        }
    }

    fn bits(&self) -> impl Iterator<Item = u64> {
        self.bytes.chunks_exact(self.dtype.size()).map(|bytes| load(self.dtype, bytes))
    }

    pub(super) fn reals(&self) -> Vec<f64> {
        self.bits().map(|bits| decode(self.dtype, bits)).collect()
    }

    /// The elements of an integer tensor.
    pub(crate) fn integers(&self) -> Vec<i64> {
        self.bits().map(|bits| integer(self.dtype, bits)).collect()
    }
}
