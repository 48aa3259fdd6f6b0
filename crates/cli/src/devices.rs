//! `polygemm devices`.

use std::path::PathBuf;

use anyhow::Result;
use polygemm::{BackendReport, Device};
use serde_json::{Value, json};

use crate::{
    Outcome,
    output::{say, write_json},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also write the list to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let backends: Vec<_> = polygemm::backends().iter().map(show).collect();
    let chosen = Device::from_env();
    if let Some(path) = &options.json {
        let selected = chosen.as_ref().ok().map(|device| {
            json!({"backend": device.backend(), "ordinal": device.ordinal(), "name": device.name(), "facts": device.facts()})
        });
        write_json(path, &json!({"selected": selected, "backends": backends}))?;
    }
    let device = chosen?;
    say!("\nselected: {device}");
    device.facts().iter().for_each(|(key, value)| say!("  {key}: {value}"));
    Ok(Outcome::Passed)
}

/// Prints a back end, and returns its entry of the JSON report.
fn show(BackendReport { name, path, devices, .. }: &BackendReport) -> Value {
    let source = path.as_ref().map_or("linked in".into(), |path| path.display().to_string());
    say!("{} ({source})", name.as_deref().unwrap_or("no back end"));
    let unusable = match devices {
        Ok(devices) => devices.is_empty().then(|| "it found no device".to_owned()),
        Err(error) => Some(error.to_string()),
    };
    unusable.iter().for_each(|reason| say!("  unusable: {reason}"));
    let devices = devices.iter().flatten().enumerate().map(|(ordinal, device)| {
        let note = device.unusable.as_ref().map(|reason| format!(", unusable: {reason}")).unwrap_or_default();
        say!("  {ordinal}: {}{note}", device.name);
        json!({"ordinal": ordinal, "name": device.name, "unusable": device.unusable})
    });
    json!({"name": name, "source": source, "unusable": unusable, "devices": devices.collect::<Vec<_>>()})
}
