//! Discounts the directions in which requests for one skill differ among themselves, such as their tone and phrasing.
//! What is left of two embeddings says more about whether they are for the same skill.
//!
//! This is whitening by the covariance within skills, as in linear discriminant analysis. With that covariance factored
//! as `L·Lᵀ`, a vector `v` is whitened to `L⁻¹·v`.

use crate::embed::dot;

/// Longer vectors are whitened in blocks of this many numbers, because the work grows with the square of the length.
const BLOCK: usize = 768;
/// Fewer samples say too little to be worth the work.
const MIN_SAMPLES: usize = 300;
/// The covariance counts half when it comes from this many samples.
const SAMPLES_AT_HALF_WEIGHT: f32 = 300.0;
/// What is added to each variance, where the mean variance is at most 1. It keeps rare directions from being blown up.
const SHRINKAGE: f32 = 0.35;

/// The rows of `L` for each block. With no blocks, it changes nothing.
pub struct Whitening(Vec<Vec<Vec<f32>>>);

impl Whitening {
    /// Each of the `deviations` is a vector less the mean of its skill's.
    pub fn new(deviations: &[Vec<f32>]) -> Self {
        if deviations.len() < MIN_SAMPLES {
            return Self(Vec::new());
        }
        let (samples, length) = (deviations.len() as f32, deviations[0].len());
        let columns: Vec<Vec<f32>> = (0..length).map(|at| deviations.iter().map(|it| it[at]).collect()).collect();
        let variance: f32 = columns.iter().map(|column| dot(column, column)).sum();
        let scale = length as f32 / variance.max(1e-6) * samples / (samples + SAMPLES_AT_HALF_WEIGHT);
        Self(columns.chunks(BLOCK).map(|columns| cholesky(columns, scale)).collect())
    }

    /// The length that a vector has once it is whitened.
    pub fn length_of(&self, mut vector: Vec<f32>) -> f32 {
        self.whiten(&mut vector)
    }

    /// Returns the vector whose dot product with any `v`, divided by `length_of(v)`, is the cosine of the whitened
    /// `query` and the whitened `v`. That spares each skill a whitened copy of its vector.
    pub fn probe(&self, mut query: Vec<f32>) -> Vec<f32> {
        let length = self.whiten(&mut query);
        for (rows, block) in self.0.iter().zip(query.chunks_mut(BLOCK)) {
            for (at, row) in rows.iter().enumerate().rev() {
                block[at] /= row[at];
                let solved = block[at];
                block[..at].iter_mut().zip(row).for_each(|(number, factor)| *number -= factor * solved);
            }
        }
        query.iter_mut().for_each(|number| *number /= length);
        query
    }

    /// Returns the length of the result, which is never zero.
    fn whiten(&self, vector: &mut [f32]) -> f32 {
        for (rows, block) in self.0.iter().zip(vector.chunks_mut(BLOCK)) {
            for (at, row) in rows.iter().enumerate() {
                block[at] = (block[at] - dot(&row[..at], &block[..at])) / row[at];
            }
        }
        dot(vector, vector).sqrt().max(1e-6)
    }
}

/// Factors the scaled and shrunk covariance of the columns, and returns the rows of the lower triangle.
fn cholesky(columns: &[Vec<f32>], scale: f32) -> Vec<Vec<f32>> {
    let mut rows = Vec::<Vec<f32>>::new();
    for column in columns {
        let mut row = Vec::with_capacity(rows.len() + 1);
        for (at, earlier) in rows.iter().enumerate() {
            row.push((scale * dot(column, &columns[at]) - dot(&row, &earlier[..at])) / earlier[at]);
        }
        // Only rounding could take it below the shrinkage.
        row.push((scale * dot(column, column) + SHRINKAGE - dot(&row, &row)).max(SHRINKAGE).sqrt());
        rows.push(row);
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cosine(whitening: &Whitening, a: &[f32], b: &[f32]) -> f32 {
        dot(&whitening.probe(a.into()), b) / whitening.length_of(b.into())
    }

    #[test]
    fn a_direction_in_which_one_skills_requests_vary_counts_less() {
        let deviations = Vec::from_iter((0..1000).map(|at| vec![(at % 3) as f32 - 1.0, 0.0, 0.0]));
        let (query, same_tone, same_topic) = ([1.0, 0.8, 0.0], [1.0, 0.0, 0.8], [0.0, 1.0, 0.2]);
        let cosines = |whitening| [same_tone, same_topic].map(|it| cosine(&whitening, &query, &it));
        let ([tone, topic], [whitened_tone, whitened_topic]) =
            (cosines(Whitening::new(&[])), cosines(Whitening::new(&deviations)));
        assert!((tone - topic).abs() < 0.01 && whitened_tone < 0.2 && whitened_topic > 0.85);
    }

    #[test]
    fn a_probe_gives_the_cosine_of_the_whitened_vectors() {
        let mut random = fastrand::Rng::with_seed(25);
        for length in [1, 2, 17, 40] {
            // Running sums make the numbers of a vector depend on each other.
            let mut vector = || {
                Vec::from_iter((0..length).scan(0.0, |sum, _| Some(*sum + random.f32() - 0.5).inspect(|it| *sum = *it)))
            };
            let whitening = Whitening::new(&Vec::from_iter((0..400).map(|_| vector())));
            let (mut a, mut b) = (vector(), vector());
            let probed = cosine(&whitening, &a, &b);
            let lengths = whitening.whiten(&mut a) * whitening.whiten(&mut b);
            assert!((probed - dot(&a, &b) / lengths).abs() < 1e-3, "{length}");
        }
        assert!(cosine(&Whitening::new(&vec![vec![0.0; 2]; 400]), &[0.0; 2], &[0.0; 2]).is_finite());
    }
}
