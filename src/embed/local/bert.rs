//! The BERT encoder. Matrix products go to `gemm`, and every other step is a plain loop.
//!
//! Activations have a row per token. The texts of a batch stand one below the other, without padding. The table of token
//! embeddings, which is most of the file, stays on disk.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, ensure};
use rayon::iter::{IntoParallelRefIterator, ParallelIterator};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    linear::Linear,
    matrix::Matrix,
    weights::{StoredTensor, Weights},
};
use crate::embed::{add_scaled, dot};

/// The parts of the model's `config.json` that are used.
#[derive(Deserialize)]
struct BertConfig {
    num_hidden_layers: usize,
    num_attention_heads: usize,
    layer_norm_eps: f32,
    hidden_act: String,
    pad_token_id: Option<usize>,
}

/// How the outputs at a text's tokens become one vector.
#[derive(Clone, Copy)]
pub enum Pooling {
    FirstToken,
    /// The outputs are only summed, since the vector is scaled to length 1 afterwards.
    Mean,
}

pub struct Bert {
    weights: Weights,
    token_table: StoredTensor,
    /// The embedding that is added to the token at each position. It includes that of the first token type.
    positions: Vec<Vec<f32>>,
    norm: LayerNorm,
    layers: Vec<Layer>,
    /// The number of features in one attention head.
    head_width: usize,
    /// A hash of some weights that any training changes, and that no copying of the file does.
    pub fingerprint: String,
}

struct Layer {
    attention: Block,
    feed_forward: Block,
}

/// One half of a layer: input projections, an activation (attention or GELU) and an output projection, followed by the
/// residual sum and a normalization.
///
/// The features between the projections are split into shards. A thread takes a shard from input to output, so the
/// threads synchronize only twice in a layer.
struct Block {
    shards: Vec<Shard>,
    norm: LayerNorm,
}

struct Shard {
    /// Attention has three input projections: the queries, the keys and the values. The feed-forward block has one.
    input_projections: Vec<Linear>,
    /// The shards' outputs are summed, so only the first has the bias.
    output_projection: Linear,
}

struct LayerNorm {
    scale: Vec<f32>,
    shift: Vec<f32>,
    epsilon: f32,
}

impl Bert {
    pub fn load(config: Value, path: &Path, threads: usize) -> Result<Self> {
        let family = config["model_type"].as_str().unwrap_or("bert").to_owned();
        let advice = "serve it behind `routing.endpoint`";
        ensure!(["bert", "roberta", "xlm-roberta"].contains(&&*family), "{family} models are not supported; {advice}");
        let config = BertConfig::deserialize(config).context("cannot use config.json")?;
        ensure!(config.hidden_act == "gelu", "the activation {} is not supported; {advice}", config.hidden_act);

        let weights = Weights::open(path).with_context(|| format!("cannot use {}", path.display()))?;
        let heads = config.num_attention_heads.max(1);
        // The number of shards must divide the number of heads, so that no head is split between two threads.
        let shards = (1..=threads).rfind(|count| heads.is_multiple_of(*count)).unwrap_or(1);
        let norm = |name: String| {
            let part = |part| anyhow::Ok(weights.matrix(&format!("{name}.LayerNorm.{part}"))?.numbers);
            anyhow::Ok(LayerNorm { scale: part("weight")?, shift: part("bias")?, epsilon: config.layer_norm_eps })
        };
        let dense = |name: &String| {
            anyhow::Ok((weights.matrix(&format!("{name}.weight"))?, weights.matrix(&format!("{name}.bias"))?.numbers))
        };
        let block = |input_names: &[String], output_name: String| {
            let inputs: Vec<_> = input_names.iter().map(dense).collect::<Result<_>>()?;
            let (output, output_bias) = dense(&format!("{output_name}.dense"))?;
            let (features, width) = (output.rows(), output.columns);
            let fits = |(weight, bias): &(Matrix, Vec<f32>)| {
                (weight.rows(), weight.columns, bias.len()) == (width, features, width)
            };
            ensure!(inputs.iter().all(fits), "the weights of {output_name} do not fit together");
            let shard = |shard: usize| {
                let own = shard * width / shards..(shard + 1) * width / shards;
                let input = |(weight, bias): &(Matrix, Vec<f32>)| {
                    Linear::new(weight, own.clone(), 0..features, bias[own.clone()].into())
                };
                let bias = if shard == 0 { output_bias.clone() } else { vec![0.0; features] };
                Shard {
                    input_projections: inputs.iter().map(input).collect(),
                    output_projection: Linear::new(&output, 0..features, own.clone(), bias),
                }
            };
            anyhow::Ok(Block { shards: (0..shards).map(shard).collect(), norm: norm(output_name)? })
        };
        let layer = |number| {
            let name = |part: &str| format!("encoder.layer.{number}.{part}");
            let projections = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
            Ok(Layer {
                attention: block(&projections, name("attention.output"))?,
                feed_forward: block(&[name("intermediate.dense")], name("output"))?,
            })
        };
        let types = weights.matrix("embeddings.token_type_embeddings.weight")?;
        let positions = weights.matrix("embeddings.position_embeddings.weight")?;
        let with_first_type =
            |position: &[f32]| position.iter().zip(&types.numbers).map(|(own, added)| own + added).collect();
        // RoBERTa counts positions from after its padding token.
        let unused = if family == "bert" { 0 } else { config.pad_token_id.unwrap_or(1) + 1 };
        let last_layer = config.num_hidden_layers.saturating_sub(1);
        let last_weights =
            weights.matrix(&format!("encoder.layer.{last_layer}.attention.output.dense.weight"))?.numbers;
        Ok(Self {
            fingerprint: hex::encode(Sha256::digest(Vec::from_iter(
                last_weights.iter().flat_map(|it| it.to_le_bytes()),
            ))),
            token_table: weights.locate("embeddings.word_embeddings.weight")?,
            positions: positions.numbers.chunks(positions.columns).skip(unused).map(with_first_type).collect(),
            norm: norm("embeddings".into())?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            head_width: types.columns / heads,
            weights,
        })
    }

    /// The most tokens that a text can have.
    pub fn max_tokens(&self) -> usize {
        self.positions.len()
    }

    /// Reads the input embedding of each token from the file.
    pub fn token_embeddings(&self, ids: &[u32]) -> Result<Vec<Vec<f32>>> {
        ids.iter().map(|id| self.weights.row(&self.token_table, *id as usize)).collect()
    }

    /// Returns one vector for each text. A text is given as the result of [`Self::token_embeddings`].
    pub fn encode(&self, texts: &[Vec<Vec<f32>>], pooling: Pooling) -> Vec<Vec<f32>> {
        let (mut hidden, mut spans) = (Matrix::zeros(0, self.norm.scale.len()), Vec::new());
        for text in texts {
            spans.push(hidden.rows()..hidden.rows() + text.len());
            for (token, position) in text.iter().zip(&self.positions) {
                hidden.numbers.extend(token.iter().zip(position).map(|(token, position)| token + position));
            }
        }
        self.norm.apply(&mut hidden);
        for layer in &self.layers {
            layer.attention.apply(&mut hidden, |projected| self.attend(&projected, &spans));
            layer.feed_forward.apply(&mut hidden, |mut wide| {
                wide[0].numbers.iter_mut().for_each(|number| *number = gelu(*number));
                wide.remove(0)
            });
        }
        let pool = |span: Range<usize>| {
            let tokens = match pooling {
                Pooling::FirstToken => 1,
                Pooling::Mean => span.len(),
            };
            let mut sum = vec![0.0; hidden.columns];
            hidden
                .numbers
                .chunks(hidden.columns)
                .skip(span.start)
                .take(tokens)
                .for_each(|row| add_scaled(&mut sum, row, 1.0));
            sum
        };
        spans.into_iter().map(pool).collect()
    }

    /// Lets each token attend to those of its own text. `projected` holds the queries, the keys and the values of one
    /// shard, and `spans` the rows of each text.
    fn attend(&self, projected: &[Matrix], spans: &[Range<usize>]) -> Matrix {
        let (width, columns) = (self.head_width, projected[0].columns);
        let mut numbers = Vec::new();
        for span in spans {
            let mut attended = Matrix::zeros(span.len(), columns);
            for first in (0..columns).step_by(width) {
                let [queries, keys, values] =
                    [0, 1, 2].map(|nth| projected[nth].slice(span.clone(), first..first + width));
                let mut scores = queries.multiply(keys.transposed());
                scores.numbers.chunks_mut(span.len()).for_each(|row| softmax(row, (width as f32).sqrt().recip()));
                scores.view().add_product(values, &mut attended, first);
            }
            numbers.append(&mut attended.numbers);
        }
        Matrix { numbers, columns }
    }
}

impl Block {
    fn apply(&self, hidden: &mut Matrix, activation: impl Fn(Vec<Matrix>) -> Matrix + Sync) {
        let run_shard = |shard: &Shard| {
            let projected = shard.input_projections.iter().map(|projection| projection.apply(hidden)).collect();
            shard.output_projection.apply(&activation(projected))
        };
        for output in self.shards.par_iter().map(run_shard).collect::<Vec<_>>() {
            add_scaled(&mut hidden.numbers, &output.numbers, 1.0);
        }
        self.norm.apply(hidden);
    }
}

impl LayerNorm {
    fn apply(&self, hidden: &mut Matrix) {
        let (features, ones) = (hidden.columns as f32, vec![1.0; hidden.columns]);
        for row in hidden.numbers.chunks_mut(hidden.columns) {
            // A dot product sums with SIMD instructions, which a plain sum of floats may not.
            let mean = dot(row, &ones) / features;
            row.iter_mut().for_each(|number| *number -= mean);
            let factor = (dot(row, row) / features + self.epsilon).sqrt().recip();
            for (number, (scale, shift)) in row.iter_mut().zip(self.scale.iter().zip(&self.shift)) {
                *number = *number * factor * scale + shift;
            }
        }
    }
}

fn softmax(scores: &mut [f32], scale: f32) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = ((*score - highest) * scale).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}

/// The GELU activation. Its error function is formula 7.1.28 of Abramowitz and Stegun, which needs no branch or library
/// call.
fn gelu(x: f32) -> f32 {
    let z = x.abs().min(8.0) * std::f32::consts::FRAC_1_SQRT_2;
    let upper = 0.000_152_014_3 + z * (0.000_276_567_2 + z * 0.000_043_063_8);
    let base = 1.0 + z * (0.070_523_08 + z * (0.042_282_01 + z * (0.009_270_527 + z * upper)));
    let fourth = (base * base) * (base * base);
    let erf = 1.0 - 1.0 / ((fourth * fourth) * (fourth * fourth));
    0.5 * (x + x.abs() * erf)
}
