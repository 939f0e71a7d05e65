//! The BERT encoder. Candle multiplies the matrices; the steps between are single passes over plain numbers.
//!
//! Activations have a row per feature and a column per token, so each product reads its weights once and in order.
//! The texts of a batch stand side by side, without padding. The table of tokens, most of the file, stays on disk.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::Value;

use super::weights::{Place, Weights};

#[derive(Deserialize)]
struct Config {
    num_hidden_layers: usize,
    num_attention_heads: usize,
    layer_norm_eps: f32,
    hidden_act: String,
    pad_token_id: Option<usize>,
}

pub struct Bert {
    weights: Weights,
    tokens: Place,
    /// What is added to the token at each position.
    positions: Vec<Vec<f32>>,
    norm: Norm,
    layers: Vec<Layer>,
    heads: usize,
}

struct Layer {
    /// Queries, keys and values in one product.
    attend: Linear,
    attended: Linear,
    attended_norm: Norm,
    widen: Linear,
    narrow: Linear,
    norm: Norm,
}

struct Linear {
    weight: Tensor,
    bias: Vec<f32>,
}

struct Norm {
    scale: Vec<f32>,
    shift: Vec<f32>,
    epsilon: f32,
}

impl Bert {
    pub fn load(config: Value, path: &Path) -> Result<Self> {
        let family = config["model_type"].as_str().unwrap_or("bert").to_owned();
        let advice = "serve it behind `routing.endpoint`";
        ensure!(["bert", "roberta", "xlm-roberta"].contains(&&*family), "{family} models are not supported; {advice}");
        let config = Config::deserialize(config).context("cannot use config.json")?;
        ensure!(config.hidden_act == "gelu", "the activation {} is not supported; {advice}", config.hidden_act);

        let weights = Weights::open(path).with_context(|| format!("cannot use {}", path.display()))?;
        let joined = |names: &[String], part: &str| {
            let parts = names.iter().map(|name| weights.tensor(&format!("{name}.{part}")));
            anyhow::Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
        };
        let linear = |names: &[String]| {
            anyhow::Ok(Linear { weight: joined(names, "weight")?, bias: joined(names, "bias")?.to_vec1()? })
        };
        let norm = |name: String| {
            let part = |part| anyhow::Ok(weights.tensor(&format!("{name}.LayerNorm.{part}"))?.to_vec1()?);
            anyhow::Ok(Norm { scale: part("weight")?, shift: part("bias")?, epsilon: config.layer_norm_eps })
        };
        let layer = |number| {
            let name = |part: &str| format!("encoder.layer.{number}.{part}");
            Ok(Layer {
                attend: linear(&["query", "key", "value"].map(|part| name(&format!("attention.self.{part}"))))?,
                attended: linear(&[name("attention.output.dense")])?,
                attended_norm: norm(name("attention.output"))?,
                widen: linear(&[name("intermediate.dense")])?,
                narrow: linear(&[name("output.dense")])?,
                norm: norm(name("output"))?,
            })
        };
        let first_type = weights.tensor("embeddings.token_type_embeddings.weight")?.get(0)?;
        let positions = weights.tensor("embeddings.position_embeddings.weight")?.broadcast_add(&first_type)?;
        // RoBERTa counts positions from after its padding token.
        let unused = if family == "bert" { 0 } else { config.pad_token_id.unwrap_or(1) + 1 };
        Ok(Self {
            tokens: weights.place("embeddings.word_embeddings.weight")?,
            positions: positions.to_vec2()?.into_iter().skip(unused).collect(),
            norm: norm("embeddings".into())?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            heads: config.num_attention_heads,
            weights,
        })
    }

    pub fn most_tokens(&self) -> usize {
        self.positions.len()
    }

    /// Each token's own vector.
    pub fn look_up(&self, ids: &[u32]) -> Result<Vec<Vec<f32>>> {
        ids.iter().map(|id| self.weights.row(&self.tokens, *id as usize)).collect()
    }

    /// For each text's looked-up tokens, the output at its first token, or else the sum over all of them.
    pub fn encode(&self, texts: &[Vec<Vec<f32>>], pools_first: bool) -> Result<Vec<Vec<f32>>> {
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
        for layer in &self.layers {
            let attended = self.attend(layer.attend.apply(hidden.clone(), columns)?, &spans, columns)?;
            layer.attended_norm.apply_to_sum(&mut hidden, &layer.attended.apply(attended, columns)?, columns);
            let mut wide = layer.widen.apply(hidden.clone(), columns)?;
            wide.iter_mut().for_each(|number| *number = gelu(*number));
            layer.norm.apply_to_sum(&mut hidden, &layer.narrow.apply(wide, columns)?, columns);
        }
        let pool = |span: Range<usize>| {
            let pooled = if pools_first { span.start..span.start + 1 } else { span };
            hidden.chunks(columns).map(|row| row[pooled.clone()].iter().sum()).collect()
        };
        Ok(spans.into_iter().map(pool).collect())
    }

    /// Lets each token attend to those of its own text.
    fn attend(&self, projected: Vec<f32>, spans: &[Range<usize>], columns: usize) -> Result<Vec<f32>> {
        let width = self.norm.scale.len() / self.heads.max(1);
        let projected = Tensor::from_vec(projected, (3, self.heads, width, columns), &Device::Cpu)?;
        let attend_within = |span: &Range<usize>| {
            let (length, own) = (span.len(), projected.narrow(3, span.start, span.len())?.contiguous()?);
            let (queries, keys, values) = (own.get(0)?, own.get(1)?, own.get(2)?);
            let mut scores = numbers(&queries.t()?.matmul(&keys)?)?;
            scores.chunks_mut(length).for_each(|row| softmax(row, (width as f32).sqrt().recip()));
            values.matmul(&Tensor::from_vec(scores, (self.heads, length, length), &Device::Cpu)?.t()?)
        };
        Ok(numbers(&Tensor::cat(&spans.iter().map(attend_within).collect::<Result<Vec<_>, _>>()?, 2)?)?)
    }
}

impl Linear {
    fn apply(&self, input: Vec<f32>, columns: usize) -> Result<Vec<f32>> {
        let mut output = numbers(&self.weight.matmul(&Tensor::from_vec(input, ((), columns), &Device::Cpu)?)?)?;
        for (row, bias) in output.chunks_mut(columns).zip(&self.bias) {
            row.iter_mut().for_each(|number| *number += bias);
        }
        Ok(output)
    }
}

impl Norm {
    fn apply_to_sum(&self, hidden: &mut [f32], added: &[f32], columns: usize) {
        hidden.iter_mut().zip(added).for_each(|(number, added)| *number += added);
        self.apply(hidden, columns);
    }

    fn apply(&self, hidden: &mut [f32], columns: usize) {
        let (mut means, mut spreads, share) = (vec![0.0; columns], vec![0.0; columns], 1.0 / self.scale.len() as f32);
        for row in hidden.chunks(columns) {
            means.iter_mut().zip(row).for_each(|(mean, number)| *mean += share * number);
        }
        for row in hidden.chunks_mut(columns) {
            row.iter_mut().zip(&means).for_each(|(number, mean)| *number -= mean);
            spreads.iter_mut().zip(row).for_each(|(spread, number)| *spread += share * *number * *number);
        }
        spreads.iter_mut().for_each(|spread: &mut f32| *spread = (*spread + self.epsilon).sqrt().recip());
        for (row, (scale, shift)) in hidden.chunks_mut(columns).zip(self.scale.iter().zip(&self.shift)) {
            row.iter_mut().zip(&spreads).for_each(|(number, spread)| *number = *number * spread * scale + shift);
        }
    }
}

fn numbers(tensor: &Tensor) -> candle_core::Result<Vec<f32>> {
    tensor.flatten_all()?.to_vec1()
}

fn softmax(scores: &mut [f32], scale: f32) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = ((*score - highest) * scale).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}

/// With formula 7.1.28 of Abramowitz and Stegun for the error function, which needs no branch or library call.
fn gelu(x: f32) -> f32 {
    let z = x.abs().min(8.0) * std::f32::consts::FRAC_1_SQRT_2;
    let upper = 0.000_152_014_3 + z * (0.000_276_567_2 + z * 0.000_043_063_8);
    let base = 1.0 + z * (0.070_523_08 + z * (0.042_282_01 + z * (0.009_270_527 + z * upper)));
    let fourth = (base * base) * (base * base);
    let erf = 1.0 - 1.0 / ((fourth * fourth) * (fourth * fourth));
    0.5 * (x + x.abs() * erf)
}
