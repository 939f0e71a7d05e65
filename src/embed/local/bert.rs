//! The BERT encoder. Matrix products go to `gemm`, and every other step is a plain loop.
//!
//! Activations have a row per feature and a column per token, so each product reads its weights once and in order. The
//! texts of a batch stand side by side, without padding. The table of token embeddings, which is most of the file,
//! stays on disk.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, ensure};
use rayon::iter::{IntoParallelIterator, ParallelIterator};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    matrix::Matrix,
    weights::{StoredTensor, Weights},
};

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
    /// Attention has three input projections: the queries, the keys and the values. The feed-forward block has one.
    input_projections: Vec<Linear>,
    output_projection: Linear,
    norm: LayerNorm,
    shards: usize,
}

struct Linear {
    weight: Matrix,
    bias: Vec<f32>,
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
        let linear = |name: &String| {
            let (weight, bias) = (weights.matrix(&format!("{name}.weight"))?, weights.matrix(&format!("{name}.bias"))?);
            anyhow::Ok(Linear { weight, bias: bias.numbers })
        };
        let block = |input_projections: &[String], output_name: String| {
            let input_projections = input_projections.iter().map(linear).collect::<Result<_>>()?;
            anyhow::Ok(Block {
                input_projections,
                output_projection: linear(&format!("{output_name}.dense"))?,
                norm: norm(output_name)?,
                shards,
            })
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
        Ok(Self {
            token_table: weights.locate("embeddings.word_embeddings.weight")?,
            positions: positions.numbers.chunks(positions.columns).skip(unused).map(with_first_type).collect(),
            norm: norm("embeddings".into())?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            head_width: types.columns / heads,
            weights,
        })
    }

    /// A hash of the last layer's output weights, which any training changes and no copying of the file does.
    pub fn fingerprint(&self) -> String {
        let weights = self.layers.last().into_iter().flat_map(|it| &it.feed_forward.output_projection.weight.numbers);
        hex::encode(Sha256::digest(Vec::from_iter(weights.flat_map(|number| number.to_le_bytes()))))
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
        let columns = texts.iter().map(Vec::len).sum();
        let (mut hidden, mut spans) = (vec![0.0; self.norm.scale.len() * columns], Vec::<Range<usize>>::new());
        for text in texts {
            let start = spans.last().map_or(0, |span| span.end);
            spans.push(start..start + text.len());
            for (column, (token, position)) in (start..).zip(text.iter().zip(&self.positions)) {
                let cells = hidden[column..].iter_mut().step_by(columns);
                cells.zip(token.iter().zip(position)).for_each(|(cell, (token, position))| *cell = token + position);
            }
        }
        self.norm.apply(&mut hidden, columns);
        let mut hidden = Matrix { numbers: hidden, columns };
        for layer in &self.layers {
            layer.attention.apply(&mut hidden, |projected| self.attend(&projected, &spans));
            layer.feed_forward.apply(&mut hidden, |mut wide| {
                wide[0].numbers.iter_mut().for_each(|number| *number = gelu(*number));
                wide.remove(0)
            });
        }
        let pool = |span: Range<usize>| {
            let pooled = match pooling {
                Pooling::FirstToken => span.start..span.start + 1,
                Pooling::Mean => span,
            };
            hidden.numbers.chunks(columns).map(|row| row[pooled.clone()].iter().sum()).collect()
        };
        spans.into_iter().map(pool).collect()
    }

    /// Lets each token attend to those of its own text. `projected` holds the queries, the keys and the values of one
    /// shard, and `spans` the columns of each text.
    fn attend(&self, projected: &[Matrix], spans: &[Range<usize>]) -> Matrix {
        let (width, columns) = (self.head_width, projected[0].columns);
        let mut numbers = vec![0.0; projected[0].numbers.len()];
        for (head, output) in numbers.chunks_mut(width * columns).enumerate() {
            for span in spans {
                let [queries, keys, values] =
                    [0, 1, 2].map(|nth| projected[nth].slice(head * width..(head + 1) * width, span.clone()));
                let mut scores = queries.transposed().multiply(keys);
                scores.numbers.chunks_mut(span.len()).for_each(|row| softmax(row, (width as f32).sqrt().recip()));
                let attended = values.multiply(scores.view().transposed());
                for (row, own) in output.chunks_mut(columns).zip(attended.numbers.chunks(span.len())) {
                    row[span.clone()].copy_from_slice(own);
                }
            }
        }
        Matrix { numbers, columns }
    }
}

impl Block {
    fn apply(&self, hidden: &mut Matrix, activation: impl Fn(Vec<Matrix>) -> Matrix + Sync) {
        let (features, width, columns) = (hidden.rows(), self.output_projection.weight.columns, hidden.columns);
        let run_shard = |shard: usize| {
            let own = shard * width / self.shards..(shard + 1) * width / self.shards;
            let project = |Linear { weight, bias }: &Linear| {
                let mut inner = weight.slice(own.clone(), 0..features).multiply(hidden.view());
                add_bias(&mut inner.numbers, &bias[own.clone()], columns);
                inner
            };
            let inner = activation(self.input_projections.iter().map(project).collect());
            self.output_projection.weight.slice(0..features, own).multiply(inner.view())
        };
        for output in (0..self.shards).into_par_iter().map(run_shard).collect::<Vec<_>>() {
            hidden.numbers.iter_mut().zip(output.numbers).for_each(|(number, added)| *number += added);
        }
        add_bias(&mut hidden.numbers, &self.output_projection.bias, columns);
        self.norm.apply(&mut hidden.numbers, columns);
    }
}

impl LayerNorm {
    fn apply(&self, hidden: &mut [f32], columns: usize) {
        let (mut means, mut variances, per_feature) =
            (vec![0.0; columns], vec![0.0; columns], 1.0 / self.scale.len() as f32);
        for row in hidden.chunks(columns) {
            means.iter_mut().zip(row).for_each(|(mean, number)| *mean += per_feature * number);
        }
        for row in hidden.chunks_mut(columns) {
            row.iter_mut().zip(&means).for_each(|(number, mean)| *number -= mean);
            variances.iter_mut().zip(row).for_each(|(variance, number)| *variance += per_feature * *number * *number);
        }
        let mut factors: Vec<f32> = variances;
        factors.iter_mut().for_each(|factor| *factor = (*factor + self.epsilon).sqrt().recip());
        for (row, (scale, shift)) in hidden.chunks_mut(columns).zip(self.scale.iter().zip(&self.shift)) {
            row.iter_mut().zip(&factors).for_each(|(number, factor)| *number = *number * factor * scale + shift);
        }
    }
}

fn add_bias(rows: &mut [f32], bias: &[f32], columns: usize) {
    for (row, bias) in rows.chunks_mut(columns).zip(bias) {
        row.iter_mut().for_each(|number| *number += bias);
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
