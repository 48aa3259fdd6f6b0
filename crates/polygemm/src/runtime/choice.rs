//! From the text of `POLYGEMM_BACKEND` to a device.

use polygemm_core::{Error, Result};

use super::{device::Device, discovery::Discovery, link::Checked};

/// The back ends that ship with polygemm. One that is left out of a build is unusable, not misspelt.
const SHIPPED: [&str; 4] = ["cpu", "cuda", "rocm", "level-zero"];

/// One entry of the list.
#[derive(Debug, PartialEq)]
struct Wish {
    name: String,
    ordinal: Option<usize>,
}

fn parse(text: &str) -> Result<Vec<Wish>> {
    let text = text.to_lowercase().replace(char::is_whitespace, "");
    let wish = |entry: &str| {
        let (name, ordinal) = entry.split_once(':').map_or((entry, None), |(name, ordinal)| (name, Some(ordinal)));
        let bad =
            |_| Error::invalid("POLYGEMM_BACKEND", format!("in {entry:?}, a device number must follow the colon"));
        Ok(Wish { name: name.to_owned(), ordinal: ordinal.map(str::parse).transpose().map_err(bad)? })
    };
    let entries = if text.chars().all(|c| c == ',') { "auto" } else { &text };
    entries.split(',').filter(|entry| !entry.is_empty()).map(wish).collect()
}

fn refused_plugins() -> String {
    let refused = Discovery::get().refused.iter();
    refused.map(|(path, error)| format!("; {} did not load: {error}", path.display())).collect()
}

/// The back end of a name.
pub(crate) fn named(name: &str) -> Result<&'static Checked> {
    let all = || Discovery::get().found.iter().map(|found| &found.backend);
    all().find(|backend| backend.name == name).ok_or_else(|| {
        if SHIPPED.contains(&name) {
            return Error::Unavailable(format!(
                "it is neither linked in nor on POLYGEMM_PLUGIN_PATH{}",
                refused_plugins()
            ));
        }
        let known: String = all().map(|backend| format!(", {}", backend.name)).collect();
        Error::invalid("POLYGEMM_BACKEND", format!("{name:?} is not one of auto{known}{}", refused_plugins()))
    })
}

/// The chosen device of a back end, or its first usable one.
fn open_on(backend: &'static Checked, ordinal: Option<usize>) -> Result<Device> {
    let first_usable = || Ok(backend.devices()?.iter().position(|device| device.unusable.is_none()).unwrap_or(0));
    Device::shared(backend, ordinal.map_or_else(first_usable, Ok::<_, Error>)?)
}

/// The first device of a list that opens. Every name is checked first, so that a misspelt one never falls back.
pub(crate) fn open(text: &str) -> Result<Device> {
    let mut tries = Vec::new();
    for Wish { name, ordinal } in parse(text)? {
        if name == "auto" {
            let all = Discovery::get().found.iter().map(|found| &found.backend);
            tries.extend(all.map(|backend| (backend.name.clone(), Ok(backend), ordinal)));
        } else {
            match named(&name) {
                Err(unknown @ Error::Invalid { .. }) => return Err(unknown),
                backend => tries.push((name, backend, ordinal)),
            }
        }
    }
    let mut reasons = Vec::new();
    for (name, backend, ordinal) in tries {
        match backend.and_then(|backend| open_on(backend, ordinal)) {
            Ok(device) => {
                reasons.iter().for_each(|reason| log::info!("{reason}"));
                log::info!("using {device}");
                return Ok(device);
            }
            // A bad setting is the user's to mend, and no reason to use another device.
            Err(setting @ Error::Invalid { .. }) => return Err(setting),
            Err(error) => reasons.push(format!("the {name} back end is unusable: {error}")),
        }
    }
    if reasons.is_empty() {
        reasons.push(format!("no back end is linked in or on POLYGEMM_PLUGIN_PATH{}", refused_plugins()));
    }
    Err(Error::Unavailable(reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_do_not_matter() {
        let wish = |name: &str, ordinal| Wish { name: name.into(), ordinal };
        assert_eq!(parse(" CUDA : 1 , cpu,").unwrap(), [wish("cuda", Some(1)), wish("cpu", None)]);
        assert_eq!(parse(" ").unwrap(), [wish("auto", None)]);
        assert!(parse("cuda:x").unwrap_err().to_string().contains("device number"));
    }
}
