//! The first-use check, for devices whose kernels have not been proven on hardware.
//!
//! While such a kernel is prepared, it solves a miniature of the problem on the private stream. The miniature has small
//! integers for data, so there is one right answer. The verdict is kept, on disk too, by binary, device and driver.

mod cache;
mod lookup;
mod operand;
mod product;

use std::{cell::RefCell, collections::HashMap, sync::OnceLock};

use parking_lot::Mutex;
use polygemm_core::{Backend, Error, Family, Kernel, Offer, Request, Result, ops::Op};

use crate::{DiskCache, Driver, Gpu};

/// A family whose kernels pass the first-use check before they serve a device with [`Driver::CHECK_KERNELS`].
///
/// A miniature keeps the problem's types, epilogue, contiguous axes and alignments, and its sizes modulo 32. A kernel
/// that is not offered for any miniature, or that loads other programs for it, is declined. One that answers wrongly
/// is [`Unavailable`](Error::Unavailable), so the host warns and takes the next candidate.
pub struct Checked<F>(pub F);

/// What was wrong with a kernel's answer, if anything.
pub type Mistake = Option<String>;

/// Prepares the kernel under test for the miniature, or the family's first for another problem that its check needs. It
/// gives `None` if that is not offered, or is not the kernel which the user would get.
pub type Prepare<'a, D, O> = &'a dyn Fn(&O, &<O as Op>::Structure) -> Result<Option<Box<dyn Kernel<Gpu<D>, O>>>>;

/// An op that has small problems with exact answers.
pub trait Checkable: Op {
    /// A problem of this kind. A `stretched` one spans several tiles, however small this one is.
    fn miniature(&self, stretched: bool) -> Self;

    /// What tells apart problems that take different paths through one kernel. Each variety is checked once.
    fn variety(&self) -> String;

    /// Solves this miniature on the private stream. It gives `None` if `prepare` did.
    fn solve<D: Driver>(&self, gpu: &Gpu<D>, prepare: Prepare<'_, D, Self>) -> Result<Option<Mistake>>;
}

impl<D: Driver, O: Checkable, F: Family<Gpu<D>, O>> Family<Gpu<D>, O> for Checked<F> {
    type Config = F::Config;

    fn name(&self) -> &str {
        self.0.name()
    }

    fn offers(&self, gpu: &Gpu<D>, problem: &O) -> Vec<Offer<F::Config>> {
        self.0.offers(gpu, problem)
    }

    fn prepare(&self, gpu: &Gpu<D>, request: &Request<'_, O>, config: F::Config) -> Result<Box<dyn Kernel<Gpu<D>, O>>> {
        if const { !D::CHECK_KERNELS } {
            return self.0.prepare(gpu, request, config);
        }
        let settings = config.to_string();
        let (kernel, binaries) = watching(|| self.0.prepare(gpu, request, config))?;
        if request.unchecked {
            return Ok(kernel);
        }
        for stretched in [true, false] {
            let miniature = &request.problem.miniature(stretched);
            // A miniature that is not stretched may be too small to vouch for any problem but itself.
            let scope = if stretched { miniature.variety() } else { miniature.to_string() };
            let prepare = |problem: &O, structure: &O::Structure| {
                let mut offers = self.0.offers(gpu, problem).into_iter();
                let is_wanted =
                    |offer: &Offer<_>| problem != miniature || F::Config::to_string(&offer.config) == settings;
                let Some(offer) = offers.find(is_wanted) else { return Ok(None) };
                let request = Request { problem, structure, unchecked: true };
                let (kernel, loaded) = watching(|| self.0.prepare(gpu, &request, offer.config))?;
                Ok((problem != miniature || binaries.iter().all(|binary| loaded.contains(binary))).then_some(kernel))
            };
            let key = format!("{}:{settings} {binaries:x?} {scope}", self.name());
            match gpu.verdicts.get(gpu, &key, || miniature.solve(gpu, &prepare))? {
                Some(None) => return Ok(kernel),
                Some(Some(mistake)) => {
                    return Err(Error::Unavailable(format!(
                        "it failed its check on this {} device: {mistake}. Please report this, with the output of \
                         `polygemm conform`",
                        gpu.caps().architecture
                    )));
                }
                None => {}
            }
        }
        Err(Error::Unsupported("it serves no problem that is small enough to check it on".into()))
    }
}

thread_local! {
    /// The hashes of the binaries that the family which is being watched has asked for.
    static LOADED: RefCell<Option<Vec<u128>>> = const { RefCell::new(None) };
}

/// Tells the check that the kernel which this thread is preparing uses a binary.
pub(crate) fn note_binary(hash: u128) {
    LOADED.with_borrow_mut(|loaded| loaded.iter_mut().for_each(|loaded| loaded.push(hash)));
}

/// The result of `prepare`, and the binaries that it asked for.
fn watching<T>(prepare: impl FnOnce() -> Result<T>) -> Result<(T, Vec<u128>)> {
    let outer = LOADED.replace(Some(Vec::new()));
    let prepared = prepare();
    let binaries = LOADED.replace(outer).unwrap_or_default();
    Ok((prepared?, binaries))
}

/// The outcomes of one device's checks.
pub(crate) struct Verdicts {
    known: Mutex<HashMap<String, Mistake>>,
    saved: DiskCache,
    device: OnceLock<String>,
}

impl Verdicts {
    pub(crate) fn new() -> Self {
        Self { known: Mutex::default(), saved: DiskCache::open("checks"), device: OnceLock::new() }
    }

    /// The verdict under `key`: from memory, from the disk or from `check`. Errors are not remembered.
    fn get<D: Driver>(
        &self,
        gpu: &Gpu<D>,
        key: &str,
        check: impl FnOnce() -> Result<Option<Mistake>>,
    ) -> Result<Option<Mistake>> {
        if let Some(verdict) = self.known.lock().get(key) {
            return Ok(Some(verdict.clone()));
        }
        // The version stands for the host's side of a kernel, which no binary holds.
        let device = self.device.get_or_init(|| format!("{} {:?}", env!("CARGO_PKG_VERSION"), gpu.describe()));
        let entry = format!("{device} {key}");
        let verdict = match self.saved.get(entry.as_bytes()) {
            Some(text) => (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into_owned()),
            None => {
                let Some(verdict) = check()? else { return Ok(None) };
                log::debug!("checked {key}: {}", verdict.as_deref().unwrap_or("right"));
                self.saved.put(entry.as_bytes(), verdict.as_deref().unwrap_or_default().as_bytes());
                verdict
            }
        };
        self.known.lock().insert(key.to_owned(), verdict.clone());
        Ok(Some(verdict))
    }
}
