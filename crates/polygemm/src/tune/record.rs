//! Writing the problems that an application meets into a workload file.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use super::results::lock;
use crate::workload::{COLUMNS, MAX_FILE_BYTES, MAX_ROWS, Problem};

/// The lines of the file, as far as this device has read it.
#[derive(Default)]
pub(super) struct Recorder {
    lines: HashSet<String>,
    bytes: u64,
}

impl Recorder {
    /// Appends a problem, unless this or another process has. The file has every column, so that any row fits.
    pub(super) fn add(&mut self, path: &Path, problem: &Problem) -> io::Result<()> {
        let (header, cells) = (COLUMNS.join(","), [vec![("suite", "recorded".to_owned())], problem.columns()].concat());
        let cell = |column: &&str| cells.iter().find(|(name, _)| name == column).map_or("", |(_, value)| value);
        let line = COLUMNS.iter().map(cell).collect::<Vec<_>>().join(",");
        if self.lines.contains(&line) {
            return Ok(());
        }
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        lock(&file)?;
        let length = file.metadata()?.len();
        if length < self.bytes {
            *self = Self::default();
        }
        let (mut added, mut text) = (String::new(), String::new());
        io::Seek::seek(&mut file, io::SeekFrom::Start(self.bytes))?;
        (&file).take((length - self.bytes).min(MAX_FILE_BYTES as u64)).read_to_string(&mut added)?;
        if length == 0 {
            text = header + "\n";
        } else if self.bytes == 0 && added.lines().next() != Some(&header) {
            return Err(io::Error::other("it is not a recording, and rows with other columns would spoil it"));
        } else if !added.is_empty() && !added.ends_with('\n') {
            text.push('\n');
        }
        self.lines.extend(added.lines().map(str::to_owned));
        self.bytes += added.len() as u64;
        if self.lines.contains(&line) {
            return Ok(());
        }
        text += &format!("{line}\n");
        if self.lines.len() > MAX_ROWS || length as usize + text.len() > MAX_FILE_BYTES {
            return Err(io::Error::other("it has reached the limit of a workload file"));
        }
        file.write_all(text.as_bytes())
    }
}
