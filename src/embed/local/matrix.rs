//! Matrices of `f32`, and their product.

use std::ops::Range;

pub struct Matrix {
    /// The numbers in row-major order.
    pub numbers: Vec<f32>,
    pub columns: usize,
}

/// A rectangular part of a matrix, which may be transposed.
#[derive(Clone, Copy)]
pub struct MatrixView<'a> {
    numbers: &'a [f32],
    /// The length and the stride of each axis: first the rows, then the columns.
    axes: [(usize, usize); 2],
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { numbers: vec![0.0; rows * columns], columns }
    }

    pub fn rows(&self) -> usize {
        self.numbers.len() / self.columns
    }

    pub fn view(&self) -> MatrixView<'_> {
        self.slice(0..self.rows(), 0..self.columns)
    }

    pub fn slice(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixView<'_> {
        assert!(!rows.is_empty() && !columns.is_empty() && rows.end <= self.rows() && columns.end <= self.columns);
        let numbers = &self.numbers[rows.start * self.columns + columns.start..];
        MatrixView { numbers, axes: [(rows.len(), self.columns), (columns.len(), 1)] }
    }
}

impl MatrixView<'_> {
    pub fn transposed(mut self) -> Self {
        self.axes.reverse();
        self
    }

    pub fn multiply(self, other: MatrixView) -> Matrix {
        let mut product = Matrix::zeros(self.axes[0].0, other.axes[1].0);
        self.add_product(other, &mut product, 0);
        product
    }

    /// Adds the product to those columns of `sum` that start at `first_column`.
    pub fn add_product(self, other: MatrixView, sum: &mut Matrix, first_column: usize) {
        let [(rows, row_stride), (depth, column_stride)] = self.axes;
        let [(other_depth, other_row_stride), (columns, other_column_stride)] = other.axes;
        assert!(depth == other_depth && rows == sum.rows() && first_column + columns <= sum.columns);
        // The kernel writes its result column by column, so it gets both factors transposed and in the other order.
        // SAFETY: `slice` has checked that both views lie inside their matrices, and the assertion that `sum` has room
        // for the product.
        #[rustfmt::skip]
        unsafe {
            gemm_f32::gemm::f32::get_gemm_fn()(
                columns, rows, depth,
                sum.numbers[first_column..].as_mut_ptr(), sum.columns as isize, 1, true,
                other.numbers.as_ptr(), other_row_stride as isize, other_column_stride as isize,
                self.numbers.as_ptr(), row_stride as isize, column_stride as isize,
                1.0, 1.0, false, false, false, gemm_common::Parallelism::None,
            );
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplies_slices_and_transposed_views() {
        let matrix = Matrix { numbers: vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], columns: 3 };
        let product = matrix.slice(0..2, 1..3).multiply(matrix.view());
        assert_eq!((product.numbers, product.columns), (vec![14.0, 19.0, 24.0, 29.0, 40.0, 51.0], 3));
        let column = matrix.view().multiply(matrix.slice(1..2, 0..3).transposed());
        assert_eq!((column.numbers, column.columns), (vec![32.0, 77.0], 1));
    }
}
