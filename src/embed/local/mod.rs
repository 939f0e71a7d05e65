//! A sentence-transformers model of the BERT family, run in this process on threads that yield to calls.

mod bert;
mod hub;
mod matrix;
mod tokenizer;
mod weights;

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use bert::Bert;
use serde_json::Value;
use tokenizer::Tokenizer;
use tokio::sync::{Semaphore, oneshot};

use super::Vector;
use crate::{config::Routing, task::blocking};

/// Small enough that a query waits little behind one.
pub const BATCH: usize = 8;
/// A model this small gains nothing from more.
const MAX_THREADS: usize = 4;
const NICENESS: i32 = 10;

const WEIGHTS: &str = "model.safetensors";
const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", WEIGHTS];
const OPTIONAL: [&str; 3] = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"];

pub struct Model {
    pub identity: String,
    tokenizer: Tokenizer,
    bert: Bert,
    /// Whether a text's vector is its first token's, rather than the mean of all.
    pools_first: bool,
    threads: rayon::ThreadPool,
    /// One batch at a time, so that a query that gives up waiting leaves no work behind.
    turn: Arc<Semaphore>,
}

impl Model {
    pub async fn open(settings: &Routing, progress: &(dyn Fn(String) + Sync)) -> Result<Arc<Self>> {
        let name = settings.model.clone();
        let dir = match Path::new(&name) {
            folder if folder.is_dir() => folder.into(),
            _ if name.starts_with(['/', '.', '~']) => bail!("there is no folder {name}"),
            _ => hub::fetch(settings, progress).await?,
        };
        progress("loading the model".into());
        blocking(move || Self::load(&name, &dir).map(Arc::new)).await
    }

    fn load(name: &str, dir: &Path) -> Result<Self> {
        let read = |file: &str| fs::read_to_string(dir.join(file)).with_context(|| format!("cannot read {file}"));
        let json = |file: &str| match OPTIONAL.contains(&file) && !dir.join(file).exists() {
            true => Ok(Value::Null),
            false => serde_json::from_str(&read(file)?).with_context(|| format!("{file} is not JSON")),
        };
        let [modules, limits, pooling] = OPTIONAL.map(json);
        let (modules, limits, pooling) = (modules?, limits?, pooling?);
        for module in modules.as_array().into_iter().flatten().filter_map(|module| module["type"].as_str()) {
            let is_known = ["Transformer", "Pooling", "Normalize"].iter().any(|known| module.ends_with(known));
            ensure!(is_known, "its module {module} is not supported; serve it behind `routing.endpoint`");
        }
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let bert = Bert::load(json("config.json")?, &dir.join(WEIGHTS), count)?;
        let most_tokens = limits["max_seq_length"].as_u64().map_or(usize::MAX, |most| most as usize);
        let lowercase = limits["do_lower_case"] == true;
        let tokenizer = Tokenizer::new(&read("tokenizer.json")?, most_tokens.min(bert.most_tokens()), lowercase);

        let threads = rayon::ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "embed".into());
        // Only Linux keeps a priority for each thread.
        let lower = |_| _ = cfg!(target_os = "linux").then(|| rustix::process::nice(NICENESS));
        let file = fs::metadata(dir.join(WEIGHTS))?;
        Ok(Self {
            identity: format!("{name} {} {:?}", file.len(), file.modified().ok()),
            tokenizer: tokenizer.context("cannot use tokenizer.json")?,
            bert,
            pools_first: pooling["pooling_mode_cls_token"] == true || pooling["pooling_mode"] == "cls",
            // A panic drops the batch's sender, which fails that batch alone.
            threads: threads.start_handler(lower).panic_handler(drop).build()?,
            turn: Arc::new(Semaphore::new(1)),
        })
    }

    pub async fn embed(self: &Arc<Self>, texts: Vec<String>) -> Result<Vec<Vector>> {
        let (model, turn) = (self.clone(), self.turn.clone().acquire_owned().await?);
        let (done, vectors) = oneshot::channel();
        self.threads.spawn(move || {
            _ = done.send(model.embed_now(&texts));
            drop(turn);
        });
        vectors.await.context("the model failed")?
    }

    fn embed_now(&self, texts: &[String]) -> Result<Vec<Vector>> {
        let tokens: Vec<_> = texts.iter().map(|text| self.tokenizer.encode(text)).collect::<Result<_>>()?;
        let rows: Vec<_> = tokens.iter().map(|ids| self.bert.look_up(ids)).collect::<Result<_>>()?;
        let sentences = self.bert.encode(&rows, self.pools_first);
        let vector = |(text, sentence): (usize, Vec<f32>)| {
            let mut words = vec![0.0; sentence.len()];
            for (id, row) in tokens[text].iter().zip(&rows[text]) {
                let rarity = self.tokenizer.rarity(*id);
                words.iter_mut().zip(row).for_each(|(sum, number)| *sum += rarity * number);
            }
            Vector::new(sentence, words)
        };
        Ok(sentences.into_iter().enumerate().map(vector).collect())
    }
}

#[cfg(test)]
mod tests;
