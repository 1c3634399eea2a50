//! Series by family and labels.

use std::collections::BTreeMap;

use crate::text::{Family, Kind, Labels, NO_LABELS, Text};

#[derive(Clone, Default)]
pub(crate) struct Registry(BTreeMap<(&'static str, Labels), Series>);

#[derive(Clone)]
struct Series {
    family: &'static Family,
    /// The value, or a histogram's sum.
    sum: f64,
    /// A histogram's observations in each bucket alone, the one without a bound last.
    buckets: Box<[u64]>,
}

impl Registry {
    /// Adds to a counter or a gauge, or makes an observation in a histogram.
    pub(crate) fn record(&mut self, family: &'static Family, labels: &[(&'static str, &str)], value: f64) {
        let series = self.series(family, Labels::new(labels));
        series.sum += value;
        if let Kind::Histogram(bounds) = family.kind
            && let Some(count) = series.buckets.get_mut(bounds.partition_point(|bound| *bound < value))
        {
            *count += 1;
        }
    }

    pub(crate) fn set(&mut self, family: &'static Family, labels: &[(&'static str, &str)], value: f64) {
        self.series(family, Labels::new(labels)).sum = value;
    }

    pub(crate) fn clear(&mut self, family: &Family) {
        self.0.retain(|(name, _), _| *name != family.name);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for ((_, labels), theirs) in &other.0 {
            let ours = self.series(theirs.family, labels.clone());
            ours.sum += theirs.sum;
            for (count, more) in ours.buckets.iter_mut().zip(&theirs.buckets) {
                *count += more;
            }
        }
    }

    pub(crate) fn write(&self, text: &mut Text) {
        let mut bucket_labels = BTreeMap::new();
        for ((name, labels), Series { family, sum, buckets }) in &self.0 {
            let Kind::Histogram(bounds) = family.kind else {
                text.sample(family, labels, sum);
                continue;
            };
            let bounds: &Vec<Labels> = bucket_labels.entry(name).or_insert_with(|| {
                let texts = bounds.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
                texts.map(|bound| Labels::new(&[("le", &bound)])).collect()
            });
            let mut total = 0;
            for (bound, count) in bounds.iter().zip(buckets) {
                total += count;
                text.line(family, "_bucket", [labels, bound], &total, None);
            }
            text.line(family, "_sum", [labels, NO_LABELS], sum, None);
            text.line(family, "_count", [labels, NO_LABELS], &total, None);
        }
    }

    fn series(&mut self, family: &'static Family, labels: Labels) -> &mut Series {
        self.0.entry((family.name, labels)).or_insert_with(|| {
            let buckets = if let Kind::Histogram(bounds) = family.kind { bounds.len() + 1 } else { 0 };
            Series { family, sum: 0.0, buckets: vec![0; buckets].into() }
        })
    }
}
