//! Matrices of plain numbers, and their product.

use std::ops::Range;

pub struct Matrix {
    /// Row after row.
    pub numbers: Vec<f32>,
    pub columns: usize,
}

/// A part of a matrix, perhaps transposed.
#[derive(Clone, Copy)]
pub struct View<'a> {
    numbers: &'a [f32],
    /// For the rows and then the columns: how many there are, and how far apart.
    axes: [(usize, usize); 2],
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.numbers.len() / self.columns
    }

    pub fn whole(&self) -> View<'_> {
        self.part(0..self.rows(), 0..self.columns)
    }

    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> View<'_> {
        assert!(!rows.is_empty() && !columns.is_empty() && rows.end <= self.rows() && columns.end <= self.columns);
        let numbers = &self.numbers[rows.start * self.columns + columns.start..];
        View { numbers, axes: [(rows.len(), self.columns), (columns.len(), 1)] }
    }
}

impl View<'_> {
    pub fn transposed(mut self) -> Self {
        self.axes.reverse();
        self
    }

    pub fn times(self, other: View) -> Matrix {
        let ([(rows, down), (depth, across)], [(inner, other_down), (columns, other_across)]) = (self.axes, other.axes);
        assert_eq!(depth, inner);
        let mut numbers = vec![0.0; rows * columns];
        // SAFETY: `part` has checked that both views lie inside their matrices, and the product has just this room.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, columns, depth,
                numbers.as_mut_ptr(), 1, columns as isize, false,
                self.numbers.as_ptr(), across as isize, down as isize,
                other.numbers.as_ptr(), other_across as isize, other_down as isize,
                0.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        };
        Matrix { numbers, columns }
    }
}
