//! Figures by the segments of keys, in a tree that stays small.
//!
//! A node has the figures of all the keys that pass through it. A name that proves rare is *folded*: its subtree joins
//! that of `*`. So a million users' `alice:cart` and `bob:cart` come to `*:cart`.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::segment::{KeySegment, extended};
use crate::store::{KeyId, KeyStart};

/// Above this, a tree is folded to half as many.
const MOST_NODES: usize = 512;
/// Folding starts with the nodes that have less than this share.
const LEAST_KEPT_SHARE: f64 = 1.0 / 256.0;
const LEAST_LISTED_SHARE: f64 = 0.005;
/// More names than this in one place are taken for ids.
const MOST_SIBLINGS: usize = 24;
pub const MOST_ROWS: usize = 32;
/// What is left of a node beside its children is rounding if its share is less than this.
const NEGLIGIBLE_SHARE: f64 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    Items,
    /// The memory of small items, which any sample shows well, and that of large ones, which are few.
    SmallBytes,
    LargeBytes,
    Requests,
    Hits,
    Misses,
    Evictions,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures([f64; Figure::Evictions as usize + 1]);

impl Index<Figure> for Figures {
    type Output = f64;

    fn index(&self, figure: Figure) -> &f64 {
        &self.0[figure as usize]
    }
}

impl IndexMut<Figure> for Figures {
    fn index_mut(&mut self, figure: Figure) -> &mut f64 {
        &mut self.0[figure as usize]
    }
}

impl Figures {
    pub fn all(value: f64) -> Self {
        Self([value; _])
    }

    pub fn with(mut self, figure: Figure, value: f64) -> Self {
        self[figure] = value;
        self
    }

    pub fn bytes(&self) -> f64 {
        self[Figure::SmallBytes] + self[Figure::LargeBytes]
    }

    fn add(&mut self, other: &Self, times: f64) {
        self.0.iter_mut().zip(other.0).for_each(|(figure, more)| *figure = (*figure + more * times).max(0.0));
    }

    /// The greatest share that it has of the memory, the items, the requests or the evictions.
    fn share_of(&self, whole: &Self) -> f64 {
        let pairs = [Figure::Items, Figure::Requests, Figure::Evictions].map(|figure| (self[figure], whole[figure]));
        let shares = pairs.into_iter().chain([(self.bytes(), whole.bytes())]).filter(|&(_, whole)| whole > 0.0);
        shares.map(|(part, whole)| part / whole).fold(0.0, f64::max)
    }
}

/// The different keys that have been seen in a node.
#[derive(Clone, Copy, Default, PartialEq)]
enum DistinctKeys {
    #[default]
    None,
    One(KeyId),
    Several,
}

impl DistinctKeys {
    fn add(&mut self, other: Self) {
        if other != Self::None && other != *self {
            *self = if *self == Self::None { other } else { Self::Several };
        }
    }
}

#[derive(Clone, Default)]
struct PrefixNode {
    figures: Figures,
    keys: DistinctKeys,
    /// How many samples the node has had, and how many the tree had had before its first.
    samples: u64,
    born: u64,
    children: HashMap<KeySegment, PrefixNode, FixedState>,
}

impl PrefixNode {
    fn merge(&mut self, other: Self) {
        self.figures.add(&other.figures, 1.0);
        self.keys.add(other.keys);
        self.born = if self.samples == 0 { other.born } else { self.born.min(other.born) };
        self.samples += other.samples;
        other.children.into_iter().for_each(|(segment, child)| self.children.entry(segment).or_default().merge(child));
    }

    fn scale(&mut self, factors: &Figures) {
        self.figures.0.iter_mut().zip(factors.0).for_each(|(figure, factor)| *figure *= factor);
        self.children.values_mut().for_each(|child| child.scale(factors));
    }

    fn count(&self) -> usize {
        1 + self.children.values().map(Self::count).sum::<usize>()
    }

    /// Folds the children that are not kept.
    fn fold_children(&mut self, is_kept: impl Fn(&KeySegment, &Self) -> bool) {
        let rare: Vec<_> =
            self.children.extract_if(|segment, child| !segment.is_wild() && !is_kept(segment, child)).collect();
        for (wild, child) in rare.into_iter().filter_map(|(segment, child)| Some((segment.wild()?, child))) {
            self.children.entry(wild).or_default().merge(child);
        }
        self.children.retain(|segment, child| is_kept(segment, child));
        self.children.shrink_to_fit();
    }

    fn fold(&mut self, is_kept: &impl Fn(&Self) -> bool) {
        self.fold_children(|_, child| is_kept(child));
        self.children.values_mut().for_each(|child| child.fold(is_kept));
    }

    /// Folds what is not worth a row, and adds the rows of what is left.
    fn list(mut self, pattern: &str, is_last: bool, listing: &mut RowBuilder) {
        let (whole, mut least) = (listing.whole, listing.least_share);
        let shares: Vec<_> = self.children.values().map(|child| child.figures.share_of(&whole)).collect();
        while shares.iter().filter(|&&share| share >= least).count() > MOST_SIBLINGS {
            least *= 2.0;
        }
        self.fold_children(|segment, child| {
            // A word that only one key has is no prefix, and may be a secret.
            let is_prefix = child.keys == DistinctKeys::Several;
            is_prefix && child.figures.share_of(&whole) >= if segment.is_wild() { listing.least_share } else { least }
        });
        for (segment, child) in self.children {
            self.figures.add(&child.figures, -1.0);
            child.list(&extended(pattern, segment.as_str()), segment.is_last(), listing);
        }
        if self.figures.share_of(&whole) > NEGLIGIBLE_SHARE {
            let pattern = if is_last { pattern.into() } else { extended(pattern, "*") };
            listing.rows.entry(pattern).or_default().add(&self.figures, 1.0);
        }
    }
}

struct RowBuilder {
    whole: Figures,
    least_share: f64,
    rows: BTreeMap<String, Figures>,
}

#[derive(Clone, Default)]
pub struct PrefixTree {
    root: PrefixNode,
    nodes: usize,
}

impl PrefixTree {
    pub fn total(&self) -> Figures {
        self.root.figures
    }

    pub fn add(&mut self, key: &KeyStart, figures: &Figures) {
        let (born, mut node, mut segments) = (self.root.samples, &mut self.root, KeySegment::all_of(key));
        loop {
            node.figures.add(figures, 1.0);
            node.keys.add(DistinctKeys::One(key.id));
            node.samples += 1;
            let Some(segment) = segments.next() else { break };
            node = node.children.entry(segment).or_insert_with(|| {
                self.nodes += 1;
                PrefixNode { born, ..PrefixNode::default() }
            });
        }
        if self.nodes > MOST_NODES {
            self.fold();
        }
    }

    /// For what belongs to no known key.
    pub fn add_to_rest(&mut self, figures: &Figures) {
        self.root.figures.add(figures, 1.0);
    }

    pub fn merge(&mut self, other: Self) {
        self.root.merge(other.root);
        self.nodes = self.root.count();
        if self.nodes > MOST_NODES {
            self.fold();
        }
    }

    pub fn scale(&mut self, factors: &Figures) {
        self.root.scale(factors);
    }

    /// A young node is judged by the samples since its birth, or old figures would keep every new prefix out.
    pub fn fold(&mut self) {
        let (whole, samples, mut least) = (self.root.figures, self.root.samples, LEAST_KEPT_SHARE);
        loop {
            self.root.fold(&|node| {
                let is_rising = node.samples > 1 && node.samples as f64 >= least * (samples - node.born) as f64;
                is_rising || node.figures.share_of(&whole) >= least
            });
            self.nodes = self.root.count();
            if self.nodes <= MOST_NODES / 2 {
                return;
            }
            least *= 2.0;
        }
    }

    /// Patterns and their figures. Each key is in one row.
    pub fn rows(&self) -> BTreeMap<String, Figures> {
        let mut listing = RowBuilder { whole: self.total(), least_share: LEAST_LISTED_SHARE, rows: BTreeMap::new() };
        loop {
            self.root.clone().list("", false, &mut listing);
            if listing.rows.len() <= MOST_ROWS {
                return listing.rows;
            }
            listing.rows.clear();
            listing.least_share *= 1.5;
        }
    }

    #[cfg(test)]
    pub fn nodes(&self) -> usize {
        self.root.count()
    }
}
