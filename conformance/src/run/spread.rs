//! Which kernels to force on which cases.
//!
//! A GPU compiles a kernel anew for each combination of types, layouts and epilogue, and that takes far longer than
//! running it. Call a kernel with one such combination a variant. The budget of variants goes to those that add most:
//! first each kernel once, then each family with each trait, then each default kernel with each trait, and then each
//! kernel with each trait. A chosen variant runs on every case that it serves.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap},
};

use super::family;
use crate::{DEFAULT_KERNEL, Profile};

/// A case, with the kernels that may be forced on it, best guess first.
pub(super) struct Entry<'a> {
    pub(super) group: &'a str,
    pub(super) profile: &'a Profile,
    pub(super) kernels: Vec<String>,
}

/// The kernels to force on each case.
#[derive(Default)]
pub(super) struct Spread {
    pub(super) kernels: Vec<Vec<String>>,
    /// One case for each chosen variant, with its kernel.
    pub(super) variants: Vec<(usize, String)>,
}

impl Spread {
    /// Gives every case its last candidate, which is the general one and has few variants, and its first if that is
    /// `wanted`. Where the first runs anyway, the library's own choice is tested too.
    pub(super) fn complete(&mut self, entries: &[Entry<'_>], wanted: &dyn Fn(&str) -> bool) {
        let mut added = BTreeSet::new();
        for (case, (kernels, Entry { profile, kernels: offered, .. })) in
            self.kernels.iter_mut().zip(entries).enumerate()
        {
            let (Some(best), Some(general)) = (offered.first(), offered.last()) else { continue };
            if wanted(best) && !kernels.contains(best) && best != general {
                kernels.push(best.clone());
                if added.insert((best, &profile.types, &profile.variant)) {
                    self.variants.push((case, best.clone()));
                }
            }
            if !kernels.contains(general) {
                kernels.push(general.clone());
            }
            if kernels.contains(best) && best != DEFAULT_KERNEL {
                kernels.push(DEFAULT_KERNEL.into());
            }
        }
    }
}

/// The group of cases that are small, yet have whole and partial tiles.
const REACH: &str = "reach";

/// Each kernel once, on the cheapest case that is made for that.
pub(super) fn smallest(entries: &[Entry<'_>]) -> Spread {
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_key(|&case| (entries[case].group != REACH, entries[case].profile.work));
    let (mut seen, mut spread) = (BTreeSet::from([DEFAULT_KERNEL]), Spread::default());
    spread.kernels.resize(entries.len(), Vec::new());
    for case in order {
        for kernel in entries[case].kernels.iter().filter(|kernel| seen.insert(kernel)) {
            spread.kernels[case].push(kernel.clone());
            spread.variants.push((case, kernel.clone()));
        }
    }
    spread
}

/// The cases that a variant serves, and the goals that running them meets, in four ranks.
#[derive(Default)]
struct Variant {
    cases: Vec<usize>,
    goals: [BTreeSet<usize>; 4],
}

fn variants<'a>(entries: &'a [Entry<'_>]) -> Vec<(&'a str, Variant)> {
    let (mut variants, mut goals, mut traits) = (BTreeMap::<_, Variant>::new(), HashMap::new(), HashMap::new());
    for (case, Entry { group, profile, kernels }) in entries.iter().enumerate() {
        let Profile { types, variant, features, .. } = profile;
        let names = [*group, types].into_iter().chain(variant.iter().chain(features).map(String::as_str));
        let traits: Vec<_> = names.map(|name| number(&mut traits, name)).collect();
        for (place, kernel) in kernels.iter().enumerate().filter(|(_, kernel)| *kernel != DEFAULT_KERNEL) {
            let chosen = variants.entry((&**kernel, types, variant)).or_default();
            chosen.cases.push(case);
            let wanted = [
                (&**kernel, &[0][..]),
                (family(kernel), &traits),
                (kernel, if place == 0 { &traits } else { &[] }),
                (kernel, &traits),
            ];
            for (rank, (subject, traits)) in wanted.into_iter().enumerate() {
                let subject = number(&mut goals, (rank, subject));
                chosen.goals[rank].extend(traits.iter().map(|name| subject << 16 | name));
            }
        }
    }
    variants.into_iter().map(|((kernel, ..), variant)| (kernel, variant)).collect()
}

fn number<K: Eq + std::hash::Hash>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}

/// The variants that a budget buys, and more if some kernel would otherwise not run. Those that cost nothing all run.
pub(super) fn within(entries: &[Entry<'_>], mut budget: usize, is_free: &dyn Fn(&str) -> bool) -> Spread {
    let variants = variants(entries);
    let mut met = BTreeSet::new();
    let gain = |variant: &Variant, met: &BTreeSet<usize>| {
        (
            variant.goals.each_ref().map(|goals| goals.iter().filter(|goal| !met.contains(goal)).count()),
            variant.cases.len(),
        )
    };
    let mut heap: BinaryHeap<_> =
        variants.iter().enumerate().map(|(index, (_, variant))| (gain(variant, &met), Reverse(index))).collect();
    let mut spread = Spread { kernels: vec![Vec::new(); entries.len()], variants: Vec::new() };
    while let Some((promised, Reverse(index))) = heap.pop() {
        let (kernel, variant) = &variants[index];
        // Gains only shrink, so one that still holds is the largest.
        let actual = gain(variant, &met);
        if actual != promised {
            heap.push((actual, Reverse(index)));
        } else if actual.0[0] > 0 || is_free(kernel) || budget > 0 {
            budget = budget.saturating_sub((!is_free(kernel)).into());
            met.extend(variant.goals.iter().flatten());
            variant.cases.iter().for_each(|&case| spread.kernels[case].push((*kernel).into()));
            spread.variants.push((variant.cases[0], (*kernel).into()));
        }
    }
    spread
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_budget_still_forces_every_kernel_and_spreads_a_family_over_the_traits() {
        let profiles = ["x", "y", "z"].map(|variant| Profile { variant: vec![variant.into()], ..Profile::default() });
        let kernels = ["tile:1", "tile:2", "tile:3"].map(String::from).to_vec();
        let entries = profiles.each_ref().map(|profile| Entry { group: "", profile, kernels: kernels.clone() });
        let mut forced = within(&entries, 0, &|_| false).kernels;
        forced.sort();
        assert_eq!(forced, [["tile:1"], ["tile:2"], ["tile:3"]]);
        assert_eq!(within(&entries, usize::MAX, &|_| false).kernels.concat().len(), 9);
    }

    #[test]
    fn a_prebuilt_kernel_runs_on_every_case_that_it_serves() {
        // The last variant adds no trait to those of the others, only a new combination.
        let variants = [["a", "x"], ["b", "y"], ["a", "y"]];
        let profiles = variants.map(|names| Profile { variant: names.map(String::from).into(), ..Profile::default() });
        let entries = profiles.each_ref().map(|profile| Entry { group: "", profile, kernels: vec!["vendor".into()] });
        assert_eq!(within(&entries, 0, &|_| true).kernels, [["vendor"]; 3]);
    }
}
