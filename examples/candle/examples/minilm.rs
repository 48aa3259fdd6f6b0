//! Embeds sentences with all-MiniLM-L6-v2, with every product on polygemm, and compares with candle's own BERT.
//!
//! ```text
//! hf download sentence-transformers/all-MiniLM-L6-v2 config.json tokenizer.json model.safetensors --local-dir minilm
//! cargo run --release --example minilm -- minilm
//! ```

use std::{env, fs, path::PathBuf, time::Instant};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{LayerNorm, VarBuilder, layer_norm, ops::softmax};
use candle_transformers::models::bert::{BertModel, Config};
use polygemm_candle::{Activation, Product};
use tokenizers::{EncodeOptions, PaddingParams};

const SENTENCES: [&str; 4] = [
    "A matrix product is most of the work of a language model.",
    "The ferry leaves at six, unless the fog is too thick to see the far bank of the river.",
    "Pruned weights save time only if the kernel can skip whole blocks.",
    "Bring an umbrella.",
];

struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    fn load(weights: VarBuilder) -> Result<Self> {
        Ok(Self { weight: weights.get_unchecked("weight")?.t()?, bias: weights.get_unchecked("bias")? })
    }

    fn apply(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        Ok(Product { input: Some(&self.bias), activation, ..Product::default() }.of(x, &self.weight)?)
    }
}

struct Layer {
    projections: [Linear; 3],
    mix: Linear,
    up: Linear,
    down: Linear,
    norms: [LayerNorm; 2],
    heads: usize,
}

impl Layer {
    fn load(weights: VarBuilder, config: &Config) -> Result<Self> {
        let linear = |name: &str| Linear::load(weights.pp(name));
        let norm = |name: &str| layer_norm(config.hidden_size, config.layer_norm_eps, weights.pp(name));
        Ok(Self {
            projections: [
                linear("attention.self.query")?,
                linear("attention.self.key")?,
                linear("attention.self.value")?,
            ],
            mix: linear("attention.output.dense")?,
            up: linear("intermediate.dense")?,
            down: linear("output.dense")?,
            norms: [norm("attention.output.LayerNorm")?, norm("output.LayerNorm")?],
            heads: config.num_attention_heads,
        })
    }

    fn apply(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, tokens, width) = x.dims3()?;
        // The heads stay strided views of each projection.
        let [queries, keys, values] = self.projections.each_ref().map(|projection| -> Result<Tensor> {
            Ok(projection.apply(x, Activation::None)?.reshape((batch, tokens, self.heads, ()))?.transpose(1, 2)?)
        });
        let alpha = ((width / self.heads) as f64).sqrt().recip();
        let scores = Product { alpha, input: Some(mask), ..Product::default() }.of(&queries?, &keys?.t()?)?;
        let context = Product::default().of(&softmax(&scores, 3)?, &values?)?.transpose(1, 2)?.reshape(x.shape())?;
        let x = self.norms[0].forward(&(self.mix.apply(&context, Activation::None)? + x)?)?;
        let hidden = self.up.apply(&x, Activation::Gelu)?;
        Ok(self.norms[1].forward(&(self.down.apply(&hidden, Activation::None)? + x)?)?)
    }
}

struct Bert {
    /// Of words, positions and token types.
    tables: [Tensor; 3],
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    fn load(weights: VarBuilder, config: &Config) -> Result<Self> {
        let table = |name: &str| weights.get_unchecked(&format!("embeddings.{name}_embeddings.weight"));
        let layer = |index| Layer::load(weights.pp(format!("encoder.layer.{index}")), config);
        Ok(Self {
            tables: [table("word")?, table("position")?, table("token_type")?],
            norm: layer_norm(config.hidden_size, config.layer_norm_eps, weights.pp("embeddings.LayerNorm"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        })
    }

    fn apply(&self, ids: &Tensor, present: &Tensor) -> Result<Tensor> {
        let ([words, positions, types], (batch, tokens)) = (&self.tables, ids.dims2()?);
        let x = words.index_select(&ids.flatten_all()?, 0)?.reshape((batch, tokens, ()))?;
        let x =
            self.norm.forward(&x.broadcast_add(&types.get(0)?)?.broadcast_add(&positions.narrow(0, 0, tokens)?)?)?;
        let mask = ((1.0 - present)? * f64::from(f32::MIN))?.reshape((batch, 1, 1, tokens))?;
        self.layers.iter().try_fold(x, |x, layer| layer.apply(&x, &mask))
    }
}

/// The mean of each sentence's tokens, scaled to length 1.
fn embeddings(states: Tensor, present: &Tensor) -> Result<Tensor> {
    let sums = states.broadcast_mul(&present.unsqueeze(2)?)?.sum(1)?;
    Ok(sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)?)
}

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).context("usage: minilm FOLDER_OF_THE_MODEL")?);
    let config: Config = serde_json::from_slice(&fs::read(folder.join("config.json")).context("config.json")?)?;
    let weights =
        VarBuilder::from_buffered_safetensors(fs::read(folder.join("model.safetensors"))?, DType::F32, &Device::Cpu)?;
    let (original, ours) = (BertModel::load(weights.clone(), &config)?, Bert::load(weights, &config)?);
    let tokenizer = tokenizers::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    let padded = EncodeOptions::default().with_padding(PaddingParams::default());

    for count in [1, 32] {
        let sentences: Vec<_> = SENTENCES.into_iter().cycle().take(count).collect();
        let encodings = tokenizer.encode(sentences, &padded).wait().map_err(Error::msg)?;
        let ids = Tensor::new(encodings.iter().map(|encoding| encoding.ids()).collect::<Vec<_>>(), &Device::Cpu)?;
        let present = ids.ne(PaddingParams::default().pad_id)?.to_dtype(DType::F32)?;
        let models: [&dyn Fn() -> Result<Tensor>; 2] =
            [&|| embeddings(original.forward(&ids, &ids.zeros_like()?, Some(&present))?, &present), &|| {
                embeddings(ours.apply(&ids, &present)?, &present)
            }];
        let differences = (models[0]()? - models[1]()?)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
        ensure!(differences.iter().all(|&difference| difference < 1e-5), "the embeddings differ from candle's");

        // Blocks of runs, in turn, so that one library's idle threads do not slow most of the other's runs.
        let mut times = [Vec::new(), Vec::new()];
        for run in 0..30 {
            let start = Instant::now();
            models[run / 5 % 2]()?;
            times[run / 5 % 2].push(start.elapsed());
        }
        let [theirs, ours] = times.map(|mut times| *times.select_nth_unstable(7).1);
        let ratio = theirs.div_duration_f64(ours);
        println!("{:?} tokens: the same embeddings; candle {theirs:.2?}, polygemm {ours:.2?}, {ratio:.2}x", ids.dims());
    }
    Ok(())
}
