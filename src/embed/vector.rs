//! The embedding of a text, and the arithmetic on it.

/// The embedding of one text. Each part is scaled to length 1, so a dot product is a cosine.
#[derive(Debug, Clone, Default)]
pub struct Vector {
    /// The model's output for the whole text.
    pub sentence: Vec<f32>,
    /// The sum of the input embeddings of the text's tokens, in which rare tokens count most. It keeps the names and
    /// jargon that a sentence vector blurs. It is empty when the vector comes from an endpoint.
    pub words: Vec<f32>,
}

impl Vector {
    /// Scales both parts to length 1.
    pub fn new(mut sentence: Vec<f32>, mut words: Vec<f32>) -> Self {
        for part in [&mut sentence, &mut words] {
            let length = dot(part, part).sqrt().max(f32::MIN_POSITIVE);
            part.iter_mut().for_each(|number| *number /= length);
        }
        Self { sentence, words }
    }

    /// The weighted sum of some vectors, scaled to length 1.
    pub fn centroid<'a>(members: impl IntoIterator<Item = (&'a Self, f32)>) -> Self {
        let mut sum = Self::default();
        for (member, weight) in members {
            for (total, part) in [(&mut sum.sentence, &member.sentence), (&mut sum.words, &member.words)] {
                total.resize(part.len(), 0.0);
                total.iter_mut().zip(part).for_each(|(total, number)| *total += weight * number);
            }
        }
        Self::new(sum.sentence, sum.words)
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // The compiler may not reorder one sum of floats, so it takes 16 separate sums to get SIMD instructions.
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
