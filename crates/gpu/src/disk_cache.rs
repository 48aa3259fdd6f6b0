//! Bytes on disk under a key. The cache may be missing, full, read-only or corrupt: each of those is only a miss.

use std::{fs, io, io::Write, path::PathBuf};

use twox_hash::XxHash3_128;

const CHECKSUM_BYTES: usize = 16;

/// A folder of entries. Each file is a checksum and then the contents, and is published by renaming.
#[derive(Debug)]
pub struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// The cache called `name` in polygemm's cache folder.
    pub fn open(name: &str) -> Self {
        Self { folder: polygemm_core::environment::cache_dir().map(|root| root.join(name)) }
    }

    /// The cache in a folder of the caller's choosing.
    pub fn at(folder: PathBuf) -> Self {
        Self { folder: Some(folder) }
    }

    fn file_name(key: &[u8]) -> String {
        format!("{:032x}", XxHash3_128::oneshot(key))
    }

    /// The contents under `key`, if they are there and whole.
    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let bytes = fs::read(self.folder.as_ref()?.join(Self::file_name(key))).ok()?;
        let (checksum, contents) = bytes.split_first_chunk::<CHECKSUM_BYTES>()?;
        (*checksum == XxHash3_128::oneshot(contents).to_le_bytes()).then(|| contents.to_vec())
    }

    /// Stores `contents` under `key`, if the disk allows.
    pub fn put(&self, key: &[u8], contents: &[u8]) {
        let Some(folder) = &self.folder else { return };
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&XxHash3_128::oneshot(contents).to_le_bytes())?;
            file.write_all(contents)?;
            file.persist(folder.join(Self::file_name(key)))?;
            Ok(())
        };
        if let Err(error) = write() {
            log::warn!("cannot write to the cache in {}: {error}", folder.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::at(folder.path().into());
        assert_eq!(cache.get(b"key"), None);
        cache.put(b"key", b"contents");
        assert_eq!(cache.get(b"key").unwrap(), b"contents");

        let path = folder.path().join(DiskCache::file_name(b"key"));
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(cache.get(b"key"), None, "cut at {length}");
        }
    }
}
