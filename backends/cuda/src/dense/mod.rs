//! Dense products on the tensor cores, for any layout, alignment and epilogue.
//!
//! A [`Plan`] cuts the product into [`panels`] that fit the workspace. For each it will [`repack`] the operands that
//! its kernel cannot read, [`multiply`], and [`reduce`] the parts of a split sum. A family offers the plans that the
//! [`cost`] model puts first.

mod config;
mod cost;
mod divisor;
pub(crate) mod lines;
mod multiply;
mod panels;
mod plan;
mod reduce;
pub(crate) mod repack;
mod room;
mod schedule;

pub(crate) use cost::overlapped;
use polygemm_core::{
    DType, Family, Kernel, Offer, Registry, Request, Result,
    ops::{Activation, GemmProblem, Input, Layout, Math, Product},
    rank,
};
use polygemm_gpu::{Caps, Program, Source, source};

pub(crate) use self::plan::{Plan, Prepared};
use self::{
    config::{Config, Engine},
    lines::Feed,
};
use crate::{Backend, hopper::is_hopper, streaming};

const DIVISOR: Source = source!("dense/divisor.cuh");
/// A plan that is estimated to take this many times as long as the best is not worth timing.
const HOPELESS: f64 = 1.3;
/// The most offers with one tile, so that the rest differ by more than the model can judge.
const MOST_ALIKE: usize = 3;

pub(crate) fn register(caps: &Caps, registry: &mut Registry<Backend>) {
    Engine::on(caps).for_each(|engine| registry.add(Dense(engine)));
}

/// An engine's plans with their estimated times, fastest first.
fn plans(engine: Engine, caps: &Caps, product: &Product) -> Vec<(f64, Plan)> {
    if !engine.serves(product) {
        return Vec::new();
    }
    // The f32 kernel's tiles have 128 rows, and it is bound by arithmetic even where few of them exist.
    let is_flat = engine == Engine::Triple && product.m <= 64 && product.n > 64;
    let plans = [false].into_iter().chain(is_flat.then_some(true)).flat_map(|turned| {
        let product = if turned { product.transposed() } else { *product };
        let feeds = Feed::of(&product, engine);
        let configs = Config::all(engine, caps, &product, feeds).map(move |config| Config { turned, ..config });
        configs.filter_map(move |config| Plan::new(caps, &product, config, feeds))
    });
    let mut plans: Vec<_> = plans.map(|plan| (cost::estimate(caps, &plan), plan)).collect();
    plans.sort_by(|a, b| a.0.total_cmp(&b.0));
    plans
}

fn offers(engine: Engine, caps: &Caps, product: &Product) -> Vec<Offer<Plan>> {
    let all = plans(engine, caps, product);
    let Some(&(time, best)) = all.first() else { return Vec::new() };
    let rival = if engine == Engine::Mma { Engine::Wgmma } else { Engine::Mma };
    let is_fastest = !is_hopper(caps) || plans(rival, caps, product).first().is_none_or(|other| time <= other.0);
    let (first, most) = match (is_fastest, is_hopper(caps) && cost::beats_vendor(product, &best, time)) {
        (false, _) => (rank::NATIVE - 1, 2),
        // The kernels for small and skinny products know better where they win.
        (true, true) => (rank::PREFERRED - 1, engine.most_offers()),
        (true, false) => (rank::NATIVE, engine.most_offers()),
    };
    let mut offers: Vec<Offer<Plan>> = Vec::new();
    for (_, plan) in all.into_iter().take_while(|&(estimate, _)| estimate <= HOPELESS * time) {
        let tile = plan.multiply.config.tile();
        if offers.len() < most
            && offers.iter().filter(|it| it.config.multiply.config.tile() == tile).count() < MOST_ALIKE
        {
            offers.push(Offer { rank: if offers.is_empty() { first } else { rank::ALTERNATIVE }, config: plan });
        }
    }
    offers
}

/// The plan that is expected to be fastest, with its microseconds.
pub(crate) fn fastest(caps: &Caps, product: &Product) -> Option<(f64, Plan)> {
    let best = Engine::on(caps).filter_map(|engine| plans(engine, caps, product).into_iter().next());
    best.min_by(|a, b| a.0.total_cmp(&b.0))
}

struct Dense(Engine);

impl Family<Backend, GemmProblem> for Dense {
    type Config = Plan;

    fn name(&self) -> &str {
        match self.0 {
            Engine::Wgmma => "wgmma",
            Engine::Triple => "wgmma-f32",
            Engine::Mma => "mma",
        }
    }

    fn offers(&self, gpu: &Backend, problem: &GemmProblem) -> Vec<Offer<Plan>> {
        offers(self.0, gpu.caps(), problem)
    }

    fn prepare(
        &self,
        gpu: &Backend,
        _: &Request<'_, GemmProblem>,
        plan: Plan,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        Ok(Box::new(plan.prepare(gpu)?))
    }
}

/// A batch of packed row-major products.
fn sample(dtype: DType, count: u64, shape: [u64; 3]) -> Product {
    Product { batch: [1, count], ..streaming::sample(dtype, shape, false) }
}

pub(crate) fn programs(caps: &Caps) -> Vec<Program> {
    let mut fused = sample(DType::F16, 1, [4096, 3072, 768]);
    (fused.out.activation, fused.out.input) = (Activation::Gelu, Input::Separate);
    fused.out.input_layout = Layout { row: 0, ..fused.out.layout };
    let samples = [
        fused,
        sample(DType::Bf16, 64, [197, 197, 63]),
        sample(DType::I8, 1, [128, 128, 65536]),
        sample(DType::F32, 1, [2048; 3]),
        sample(DType::F64, 1, [130, 67, 9001]),
        Product { math: Math::Tf32, ..sample(DType::F32, 1, [2048; 3]) },
    ];
    let best = |engine| samples.iter().filter_map(move |product| offers(engine, caps, product).into_iter().next());
    Engine::on(caps).flat_map(best).flat_map(|offer| offer.config.programs()).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caps(architecture: &str, shared_bytes: u32) -> Caps {
        Caps {
            architecture: architecture.into(),
            units: 132,
            shared_bytes,
            cache_bytes: 50 << 20,
            memory_bytes: 80 << 30,
            f64: true,
        }
    }

    /// The default among this module's families on Hopper.
    fn default(product: &Product) -> (i32, Config) {
        let caps = caps("sm_90a", 227 << 10);
        let best =
            Engine::on(&caps).flat_map(|engine| offers(engine, &caps, product)).max_by_key(|offer| offer.rank).unwrap();
        (best.rank, best.config.multiply.config)
    }

    #[test]
    fn the_vendor_keeps_only_what_it_is_good_at() {
        let is_ours = |dtype, count, shape| default(&sample(dtype, count, shape)).0 > rank::VENDOR;
        assert!(!is_ours(DType::Bf16, 1, [8192; 3]));
        assert!(is_ours(DType::Bf16, 1, [4095; 3]));
        assert!(is_ours(DType::F16, 768, [197, 64, 197]));
        assert!(is_ours(DType::F32, 1, [2048; 3]));
        assert!(is_ours(DType::I8, 1, [4096; 3]));
    }

    #[test]
    fn a_small_output_of_long_sums_is_split_until_the_device_is_full() {
        let (_, config) = default(&sample(DType::F32, 1, [128, 128, 65536]));
        assert!((120..=132).contains(&(config.splits * 128 / config.cols)), "{config}");
    }

    #[test]
    fn short_f32_sums_are_left_to_plain_arithmetic() {
        let caps = caps("sm_90a", 227 << 10);
        assert!(
            Engine::on(&caps).all(|engine| offers(engine, &caps, &sample(DType::F32, 1, [1024, 1024, 32])).is_empty())
        );
    }

    #[test]
    fn every_plan_fits_its_device_and_has_its_own_name() {
        for caps in [caps("sm_90a", 227 << 10), caps("sm_120", 99 << 10)] {
            for (dtype, engine) in [DType::F16, DType::F32, DType::I8]
                .into_iter()
                .flat_map(|dtype| Engine::on(&caps).map(move |engine| (dtype, engine)))
            {
                for shape in [[1, 1, 64], [197, 197, 64], [1000, 1000, 1000], [255, 50257, 769], [1 << 31, 3, 70]] {
                    let plans = plans(engine, &caps, &sample(dtype, 3, shape));
                    let names: std::collections::HashSet<_> = plans.iter().map(|(_, plan)| plan.to_string()).collect();
                    assert_eq!(names.len(), plans.len());
                    assert_eq!(plans.is_empty(), (dtype == DType::F32) != (engine == Engine::Triple));
                    for (time, plan) in plans {
                        let room = plan.multiply.room;
                        assert!(
                            time.is_finite() && room.stages >= 2 && room.bytes <= caps.shared_bytes.into(),
                            "{plan} for {shape:?}"
                        );
                    }
                }
            }
        }
    }
}
