//! A linear layer, with its weights laid out for the few tokens of one query.
//!
//! Such a product takes as long to read its weights from memory as to compute. So they are kept in narrow panels, each of
//! which is read once from start to end, and then stays in the processor's cache for the remaining tokens.

use std::ops::Range;

use super::matrix::Matrix;

/// The most output features in a panel. The widest kernel computes this many at once.
const PANEL_WIDTH: usize = 64;

pub struct Linear {
    /// Each has a row for every input feature, and a column for each of its output features.
    panels: Vec<Matrix>,
    bias: Vec<f32>,
}

impl Linear {
    /// Takes a part of a layer. `weight` has a row for each output feature, and `bias` a number for each of `outputs`.
    pub fn new(weight: &Matrix, outputs: Range<usize>, inputs: Range<usize>, bias: Vec<f32>) -> Self {
        // For more than 48 tokens the kernel would copy each panel into a layout that it has already.
        gemm_common::gemm::set_lhs_packing_threshold_single_thread(256);
        let panel = |first: usize| {
            let mut panel = Matrix::zeros(inputs.len(), PANEL_WIDTH.min(outputs.end - first));
            for (column, row) in weight.numbers.chunks(weight.columns).skip(first).take(panel.columns).enumerate() {
                let cells = panel.numbers[column..].iter_mut().step_by(panel.columns);
                cells.zip(&row[inputs.clone()]).for_each(|(cell, number)| *cell = *number);
            }
            panel
        };
        Self { panels: outputs.clone().step_by(PANEL_WIDTH).map(panel).collect(), bias }
    }

    /// `input` has a row for each token, and so has the result.
    pub fn apply(&self, input: &Matrix) -> Matrix {
        let mut output = Matrix { numbers: self.bias.repeat(input.rows()), columns: self.bias.len() };
        for (at, panel) in self.panels.iter().enumerate() {
            input.view().add_product(panel.view(), &mut output, at * PANEL_WIDTH);
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_layer_gives_the_plain_product_whatever_its_width() {
        let mut random = fastrand::Rng::with_seed(25);
        let mut matrix =
            |rows: usize, columns| Matrix { numbers: (0..rows * columns).map(|_| random.f32()).collect(), columns };
        let weight = matrix(200, 30);
        for (tokens, outputs) in [(1, 0..1), (7, 10..74), (50, 3..200)] {
            let (input, bias) = (matrix(tokens, 20), matrix(1, outputs.len()).numbers);
            let applied = Linear::new(&weight, outputs.clone(), 5..25, bias.clone()).apply(&input);
            let product = input.view().multiply(weight.slice(outputs, 5..25).transposed());
            let expected = product.numbers.iter().zip(bias.iter().cycle()).map(|(number, bias)| number + bias);
            assert_eq!(applied.numbers.len(), product.numbers.len());
            assert!(applied.numbers.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
        }
    }
}
