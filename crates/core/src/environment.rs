//! The settings that the host and the back ends both read. None is read in a warm call.

use std::{env, path::PathBuf, sync::Once};

/// Where tuning results and compiled kernels go: `POLYGEMM_CACHE_DIR`, else the platform's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let chosen = env::var_os("POLYGEMM_CACHE_DIR").filter(|dir| !dir.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("polygemm")))
}

/// Logs to standard error if `POLYGEMM_LOG` is set and the application has installed no logger.
///
/// Without the variable nothing is installed, so that the application can still install its own.
pub fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if env::var_os("POLYGEMM_LOG").is_some() {
            // The only failure is that the application has a logger, which then gets the records.
            let _ = env_logger::try_init_from_env("POLYGEMM_LOG");
        }
    });
}

/// Tells the user of something that they should act on: through the logger if there is one, else on standard error.
pub fn warn(message: impl std::fmt::Display) {
    use std::io::Write;

    if log::max_level() == log::LevelFilter::Off && env::var_os("POLYGEMM_LOG").is_none() {
        // A closed standard error must not fail the call that warns.
        let _ = writeln!(std::io::stderr(), "polygemm: warning: {message}");
    } else {
        log::warn!("{message}");
    }
}
