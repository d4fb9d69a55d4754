//! A weighted choice, shared by the command mix, value sizes and Zipf's law.

pub struct Weighted<T> {
    choices: Vec<T>,
    /// The first 32-bit draw that belongs to each choice after the first.
    thresholds: Vec<u32>,
}

impl<T> Weighted<T> {
    /// Takes at least one choice; every weight is positive.
    pub fn new(weighted: impl IntoIterator<Item = (T, f64)>) -> Self {
        let (choices, weights): (Vec<T>, Vec<f64>) = weighted.into_iter().unzip();
        let scale = 2f64.powi(32) / weights.iter().sum::<f64>();
        let thresholds = weights[..weights.len() - 1].iter().scan(0.0, |sum, weight| {
            *sum += weight;
            Some((*sum * scale) as u32)
        });
        Self { choices, thresholds: thresholds.collect() }
    }

    /// The index of the choice that a uniform draw selects.
    #[inline(always)]
    pub fn index(&self, draw: u32) -> usize {
        self.thresholds.partition_point(|&threshold| threshold <= draw)
    }

    #[inline(always)]
    pub fn pick(&self, draw: u32) -> &T {
        &self.choices[self.index(draw)]
    }

    #[inline(always)]
    pub fn choices(&self) -> &[T] {
        &self.choices
    }
}
