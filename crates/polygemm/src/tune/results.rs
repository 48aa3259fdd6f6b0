//! The results file: a header, then one self-contained line for each result, with tabs between its fields.
//!
//! Damage therefore costs only the lines that it touches, and a writer carries over every line that is not its own.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use polygemm_core::{Error, Result};

use super::{Outcome, key::Key};
use crate::{Device, workload::read_limited};

const FORMAT: u32 = 1;
const TITLE: &str = "# polygemm tuning results, format ";
const COLUMNS: &str = "# device\thardware\tsoftware\tproblem\tbucket\tkernel\tdefault\tmicros\tdefault_micros";
const MAX_BYTES: usize = 64 << 20;
/// How long to wait for another process to finish with a file.
const PATIENCE: Duration = Duration::from_secs(20);

/// What a result was measured on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Machine {
    name: String,
    pub(super) hardware: String,
    pub(super) software: String,
}

/// Text that stays one field of one line.
fn field(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Machine {
    /// The part that is known without loading any library.
    pub(super) fn name_of(device: &Device) -> String {
        field(&format!("{} {}", device.backend(), device.name()))
    }

    pub(super) fn of(device: &Device) -> Self {
        let (mut hardware, mut software) =
            (Vec::new(), vec![concat!("polygemm ", env!("CARGO_PKG_VERSION")).to_owned()]);
        for (key, value) in device.facts() {
            match key.as_str() {
                "driver" | "libraries" => software.push(field(value)),
                "memory_bytes" | "cache_bytes" | "prebuilt" => {}
                _ => hardware.push(field(&format!("{key}={value}"))),
            }
        }
        Self { name: Self::name_of(device), hardware: hardware.join(", "), software: software.join(", ") }
    }
}

/// One result.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) machine: Machine,
    pub(super) key: Key,
    pub(super) kernel: String,
    /// The back end's first candidate at the time.
    pub(super) default: String,
    micros: f64,
    default_micros: f64,
}

impl Entry {
    pub(super) fn new(machine: Machine, key: Key, outcome: &Outcome) -> Self {
        let (kernel, default) = (outcome.kernel.clone(), outcome.first_candidate.clone());
        Self { machine, key, kernel, default, micros: outcome.micros, default_micros: outcome.default_micros }
    }

    pub(super) fn replaces(&self, old: &Self) -> bool {
        self.key.exact == old.key.exact && self.machine == old.machine
    }

    /// Why its kernel runs, for a plan's explanation.
    pub(super) fn reason(&self, is_exact: bool) -> String {
        let problem = if is_exact { "this problem".into() } else { format!("the similar problem {}", self.key.exact) };
        format!("it was tuned for {problem}: {:.2} us, and the default {:.2} us", self.micros, self.default_micros)
    }

    fn line(&self) -> String {
        let Self {
            machine: Machine { name, hardware, software },
            key: Key { exact, bucket },
            micros,
            default_micros,
            ..
        } = self;
        let (kernel, default) = (field(&self.kernel), field(&self.default));
        format!(
            "{name}\t{hardware}\t{software}\t{exact}\t{bucket}\t{kernel}\t{default}\t{micros:.3}\t{default_micros:.3}\n"
        )
    }

    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.splitn(10, '\t').map(str::to_owned).collect();
        let [name, hardware, software, exact, bucket, kernel, default, micros, default_micros] =
            fields.try_into().ok()?;
        let (micros, default_micros) = (micros.parse().ok()?, default_micros.parse().ok()?);
        let (machine, key) = (Machine { name, hardware, software }, Key { exact, bucket });
        Some(Self { machine, key, kernel, default, micros, default_micros })
    }
}

enum Line {
    /// A line of the header, or an empty one.
    Frame,
    Comment,
    Entry(Box<Entry>),
    Damaged,
}

/// A file's lines, each with its bytes.
fn lines(bytes: &[u8]) -> impl Iterator<Item = (Line, &[u8])> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    bytes.split_inclusive(|&byte| byte == b'\n').map(|line| {
        let kind = match str::from_utf8(line.trim_ascii_end()) {
            Ok(text) if text.is_empty() || text == COLUMNS || text.starts_with(TITLE) => Line::Frame,
            _ if line.starts_with(b"#") && line.ends_with(b"\n") => Line::Comment,
            text => text.ok().and_then(Entry::parse).map_or(Line::Damaged, |entry| Line::Entry(entry.into())),
        };
        (kind, line.trim_ascii_end())
    })
}

/// A file's bytes, or none if it is not there. One that this version must neither use nor change is an error.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Ok(metadata) if !metadata.is_file() => return Err(io::Error::other("it is not a regular file")),
        _ => read_limited(path, MAX_BYTES)?,
    };
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    let format =
        lines(&bytes).next().and_then(|(_, line)| str::from_utf8(line).ok()?.strip_prefix(TITLE)?.parse::<u32>().ok());
    match format {
        Some(format) if format > FORMAT => {
            Err(io::Error::other(format!("it has format {format}, and this version of polygemm knows up to {FORMAT}")))
        }
        _ => Ok(bytes),
    }
}

/// The entries for devices of a name, and what is wrong with the file, if anything.
pub(super) fn load(path: &Path, name: &str) -> (Vec<Entry>, Option<String>) {
    let bytes = match read(path) {
        Ok(bytes) => bytes,
        Err(error) => {
            return (Vec::new(), Some(format!("cannot use the tuning results in {}: {error}", path.display())));
        }
    };
    let (mut entries, mut damaged) = (Vec::new(), None);
    for (number, (line, _)) in (1..).zip(lines(&bytes)) {
        match line {
            Line::Entry(entry) if entry.machine.name == name => entries.push(*entry),
            Line::Damaged => _ = damaged.get_or_insert(number),
            _ => {}
        }
    }
    (
        entries,
        damaged
            .map(|line| format!("{} is damaged, first in line {line}; only its whole lines are used", path.display())),
    )
}

/// Takes a file's lock, which ends with the file's handle or with the process.
pub(super) fn lock(file: &File) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(2)),
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process keeps it locked")),
            result => return Ok(result?),
        }
    }
}

/// Adds an entry to whatever the file holds by now.
pub(super) fn save(path: &Path, entry: &Entry) -> Result<()> {
    // A link keeps pointing at the results.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    merge(&target, entry)
        .map_err(|error| Error::Unavailable(format!("cannot save tuning results in {}: {error}", path.display())))
}

fn merge(path: &Path, entry: &Entry) -> io::Result<()> {
    let beside = |suffix: &str| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        name
    };
    let old = fs::metadata(path).ok();
    // Renaming would replace even a file that its owner has protected.
    if old.as_ref().is_some_and(|old| old.permissions().readonly() || !old.is_file()) {
        return Err(io::Error::other("it is read-only, or not a regular file"));
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // The results file is replaced, so it cannot carry the lock itself.
    let guard = File::options().append(true).create(true).open(beside(".lock"))?;
    lock(&guard)?;

    let mut merged = format!("{TITLE}{FORMAT}\n{COLUMNS}\n").into_bytes();
    for (line, bytes) in lines(&read(path)?) {
        let prefix: &[u8] = match line {
            Line::Frame => continue,
            Line::Entry(old) if entry.replaces(&old) => continue,
            Line::Entry(_) | Line::Comment => b"",
            Line::Damaged => b"# unreadable: ",
        };
        merged.extend([prefix, bytes, b"\n"].concat());
    }
    merged.extend(entry.line().bytes());
    if merged.len() > MAX_BYTES {
        return Err(io::Error::other(format!("it has reached the limit of {} MiB", MAX_BYTES >> 20)));
    }
    let mut draft = File::create(beside(".new"))?;
    draft.write_all(&merged)?;
    old.map_or(Ok(()), |old| draft.set_permissions(old.permissions()))?;
    draft.sync_all()?;
    fs::rename(beside(".new"), path)
}
