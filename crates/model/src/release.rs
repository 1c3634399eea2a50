//! Kubernetes releases. What differs between them is kept in tables whose rows name [`Releases`], not in comparisons.

use std::{fmt, str::FromStr};

/// A minor release of Kubernetes, such as 1.35. It need not be one that keelet supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Release {
    minor: u16,
}

/// The releases from a first to a last one, both included. It is written `1.35..1.36`, and either end may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Releases {
    pub first: Option<Release>,
    pub last: Option<Release>,
}

/// The kubelet version that keelet reports. It displays as `v1.34.3+keelet.0.1.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KubeletVersion {
    pub release: Release,
    pub patch: u16,
}

/// How a kubelet's release stands to its API server's, by Kubernetes' version skew policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skew {
    Supported,
    /// A kubelet may not be newer than the API server.
    TooNew,
    /// A kubelet may be at most three releases older.
    TooOld,
}

/// Text that names no release.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a Kubernetes version such as 1.35 or v1.35.2")]
pub struct InvalidVersion(String);

impl Release {
    /// The oldest release that keelet stands in for.
    pub const OLDEST: Self = Self::new(33);
    /// The newest release that keelet stands in for. Its API types are the ones in use.
    pub const NEWEST: Self = Self::new(37);

    /// The release `1.minor`.
    pub const fn new(minor: u16) -> Self {
        Self { minor }
    }

    /// The number after `1.`.
    pub fn minor(self) -> u16 {
        self.minor
    }

    /// Every release that keelet stands in for, oldest first.
    pub fn supported() -> impl DoubleEndedIterator<Item = Self> {
        (Self::OLDEST.minor..=Self::NEWEST.minor).map(Self::new)
    }

    /// Whether keelet stands in for this release.
    pub fn is_supported(self) -> bool {
        (Self::OLDEST..=Self::NEWEST).contains(&self)
    }

    /// How a kubelet of this release stands to `api_server`.
    pub fn skew(self, api_server: Self) -> Skew {
        match api_server.minor.checked_sub(self.minor) {
            None => Skew::TooNew,
            Some(0..=3) => Skew::Supported,
            Some(_) => Skew::TooOld,
        }
    }
}

impl Releases {
    /// Every release.
    pub const ALL: Self = Self { first: None, last: None };

    /// From `1.minor` on.
    pub const fn since(minor: u16) -> Self {
        Self { first: Some(Release::new(minor)), last: None }
    }

    /// Whether `release` is among them.
    pub fn contains(self, release: Release) -> bool {
        self.first.is_none_or(|first| first <= release) && self.last.is_none_or(|last| release <= last)
    }
}

impl KubeletVersion {
    /// What keelet reports when no release is recorded or set.
    pub const DEFAULT: Self = Self { release: Release::new(34), patch: 3 };

    /// This version, or the API server's if that is of an older release.
    #[must_use]
    pub fn at_most(self, api_server: Self) -> Self {
        if self.release > api_server.release { api_server } else { self }
    }
}

impl Default for Release {
    fn default() -> Self {
        KubeletVersion::DEFAULT.release
    }
}

impl Default for KubeletVersion {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", self.minor)
    }
}

impl fmt::Display for KubeletVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}.{}+keelet.{}", self.release, self.patch, crate::VERSION)
    }
}

/// Takes `1.35`, and what distributions report, such as `v1.35.2-eks-a737599` or `v1.35.2+k3s1`.
impl FromStr for KubeletVersion {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let invalid = || InvalidVersion(crate::text::truncate(text, 100).to_owned());
        let numbers = text.strip_prefix('v').unwrap_or(text).split(['-', '+']).next().unwrap_or_default();
        let numbers = numbers.strip_prefix("1.").ok_or_else(invalid)?;
        let (minor, patch) = numbers.split_once('.').unwrap_or((numbers, "0"));
        match (minor.parse(), patch.parse()) {
            (Ok(minor), Ok(patch)) => Ok(Self { release: Release::new(minor), patch }),
            _ => Err(invalid()),
        }
    }
}

impl FromStr for Release {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        text.parse().map(|version: KubeletVersion| version.release)
    }
}

impl FromStr for Releases {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let end = |text: &str| if text.is_empty() { Ok(None) } else { text.parse().map(Some) };
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        Ok(Self { first: end(first)?, last: end(last)? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn versions_are_read_as_distributions_write_them() {
        for (text, minor, patch) in
            [("1.35", 35, 0), ("v1.33.4", 33, 4), ("v1.36.2-eks-a737599", 36, 2), ("v1.37.0-beta.0+a.b", 37, 0)]
        {
            assert_eq!(text.parse(), Ok(KubeletVersion { release: Release::new(minor), patch }), "{text}");
        }
        for text in ["", "35", "2.0", "1.x", "1.35.", "1.35.1.2", "1.99999"] {
            assert!(text.parse::<KubeletVersion>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_kubelet_may_be_three_releases_older_and_never_newer() {
        let skews = [33, 34, 37, 38].map(|api_server| Release::new(34).skew(Release::new(api_server)));
        assert_eq!(skews, [Skew::TooNew, Skew::Supported, Skew::Supported, Skew::TooOld]);
        let version = |text: &str| text.parse::<KubeletVersion>().unwrap();
        assert_eq!(version("1.35.6").at_most(version("1.34.2")), version("1.34.2"));
        assert_eq!(version("1.35.6").at_most(version("1.35.2")), version("1.35.6"));
    }

    #[test]
    fn a_range_includes_both_ends() {
        let minors = |text: &str| -> Vec<_> {
            let releases: Releases = text.parse().unwrap();
            Release::supported().filter(|release| releases.contains(*release)).map(Release::minor).collect()
        };
        assert_eq!(minors("..1.34"), [33, 34]);
        assert_eq!(minors("1.35"), [35]);
        assert_eq!(minors("1.36.."), [36, 37]);
        assert_eq!(minors("").len(), Release::supported().count());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_reported_reads_back_the_same(minor: u16, patch: u16) {
            let version = KubeletVersion { release: Release::new(minor), patch };
            prop_assert_eq!(version.to_string().parse::<KubeletVersion>(), Ok(version));
        }
    }
}
