//! Which Kubernetes release keelet stands in for.
//!
//! No flag can say so: kubeadm runs `kubelet --version` with no other flag, and a returning kubelet would refuse it.

use std::{env, ffi::OsStr, fs, io, path::Path};

use keelet_model::release::{KubeletVersion, Release};

use crate::Error;

/// Where `keelet-switch` records the version.
pub const RELEASE_FILE: &str = "/etc/keelet/release";
/// The environment variable that wins over [`RELEASE_FILE`].
pub const RELEASE_VARIABLE: &str = "KEELET_RELEASE";

/// The version that is set for this process, or else recorded on this machine, or else the default.
pub fn chosen_version() -> Result<KubeletVersion, Error> {
    choose(env::var_os(RELEASE_VARIABLE).as_deref(), Path::new(RELEASE_FILE))
}

pub(crate) fn choose(variable: Option<&OsStr>, file: &Path) -> Result<KubeletVersion, Error> {
    if let Some(text) = variable.filter(|text| !text.is_empty()) {
        return parse(RELEASE_VARIABLE, &text.to_string_lossy());
    }
    let place = file.to_string_lossy();
    match fs::read(file) {
        Ok(bytes) => parse(&place, &keelet_yaml::decode(&bytes).map_err(|cause| Error::new(&place, cause))?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(KubeletVersion::DEFAULT),
        Err(error) => Err(Error::new(&place, error)),
    }
}

fn parse(place: &str, text: &str) -> Result<KubeletVersion, Error> {
    let version: KubeletVersion = text.trim().parse().map_err(|cause| Error::new(place, cause))?;
    if !version.release.is_supported() {
        let (release, oldest, newest) = (version.release, Release::OLDEST, Release::NEWEST);
        return Err(Error::new(place, format_args!("keelet stands in for {oldest} to {newest}, not for {release}")));
    }
    Ok(version)
}
