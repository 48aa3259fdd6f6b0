//! The tuner's controls, and the variables that set them.

use std::{env, path::PathBuf, str::FromStr, time::Duration};

use polygemm_core::{Error, Result, environment};

/// Whether results are used and made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Always run the default kernel.
    Off,
    /// Use stored results, and the default kernel for other problems.
    #[default]
    Use,
    /// Also tune each problem that has no result, when it is first met.
    On,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "use" | "" => Ok(Self::Use),
            "on" => Ok(Self::On),
            _ => Err(Error::invalid("POLYGEMM_TUNE", format!("{text:?} is not one of use, on, off"))),
        }
    }
}

/// A device's tuning controls. See [`Device::set_tuning`](crate::Device::set_tuning).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// `POLYGEMM_TUNE`.
    pub mode: Mode,
    /// The most time to spend timing one problem's kernels: two seconds at first. Compiling them comes on top.
    pub budget: Duration,
    /// The results file: `POLYGEMM_TUNE_FILE`, else `tuning.tsv` in the cache folder. Without one, results last only
    /// as long as these settings.
    pub results: Option<PathBuf>,
    /// A workload file that each new problem is added to, in any mode: `POLYGEMM_TUNE_RECORD`.
    pub record: Option<PathBuf>,
}

impl Settings {
    /// The settings that the environment gives.
    pub fn from_env() -> Result<Self> {
        // Paths are made absolute, so that they keep their meaning if the application changes its directory.
        let absolute = |path: PathBuf| std::path::absolute(path).ok();
        let path = |variable| absolute(env::var_os(variable)?.into());
        Ok(Self {
            mode: env::var_os("POLYGEMM_TUNE").unwrap_or_default().to_string_lossy().parse()?,
            budget: Duration::from_secs(2),
            results: path("POLYGEMM_TUNE_FILE").or_else(|| absolute(environment::cache_dir()?.join("tuning.tsv"))),
            record: path("POLYGEMM_TUNE_RECORD"),
        })
    }
}
