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
                add_scaled(total, part, weight);
            }
        }
        Self::new(sum.sentence, sum.words)
    }

    /// The numbers of both parts, one after the other.
    pub fn joined(&self) -> Vec<f32> {
        [&self.sentence[..], &self.words].concat()
    }

    /// Packs the vector into one signed byte for each number, after the length of `sentence` as a little-endian `u16`.
    /// That changes a cosine by about a thousandth.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::from((self.sentence.len() as u16).to_le_bytes());
        for part in [&self.sentence, &self.words] {
            let largest = part.iter().fold(f32::MIN_POSITIVE, |largest, number| largest.max(number.abs()));
            bytes.extend(part.iter().map(|number| ((number / largest * 127.0).round() as i8).cast_unsigned()));
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (length, numbers) = bytes.split_first_chunk()?;
        let (sentence, words) = numbers.split_at_checked(u16::from_le_bytes(*length).into())?;
        let unpack = |part: &[u8]| part.iter().map(|byte| byte.cast_signed().into()).collect();
        Some(Self::new(unpack(sentence), unpack(words)))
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

/// Adds `factor` times `vector` to `sum`.
pub fn add_scaled(sum: &mut [f32], vector: &[f32], factor: f32) {
    sum.iter_mut().zip(vector).for_each(|(sum, number)| *sum += factor * number);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_vector_keeps_its_direction() {
        let mut random = fastrand::Rng::with_seed(25);
        for lengths in [[384, 384], [3072, 0], [1, 0]] {
            let [sentence, words] = lengths.map(|length| (0..length).map(|_| random.f32() - 0.5).collect());
            let vector = Vector::new(sentence, words);
            let unpacked = Vector::from_bytes(&vector.to_bytes()).unwrap();
            assert!(dot(&vector.sentence, &unpacked.sentence) > 0.999);
            assert!(
                unpacked.words.len() == lengths[1] && (lengths[1] == 0 || dot(&vector.words, &unpacked.words) > 0.999)
            );
        }
        assert!(Vector::from_bytes(&[9, 0, 1]).is_none());
    }
}
