//! `init`: an authority, a certificate for the nodes, and a different secret for each purpose.

use std::{
    fs::{self, DirBuilder},
    io::Write,
    net::IpAddr,
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde_json::json;
use shardwright_host::net::Address;
use tempfile::NamedTempFile;

use crate::{
    args::{
        Global, InitArgs,
        secrets::{CA, CA_KEY, CERTIFICATE, CLUSTER_SECRET, KEY, PASSWORD, TOKEN, TOKENS},
    },
    render::{self, text::plain},
};

const DAY: Duration = Duration::from_secs(86_400);
const AUTHORITY_DAYS: u32 = 20 * 365;
/// The longest that Apple's systems accept.
const CERTIFICATE_DAYS: u32 = 825;
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
const NO_TOKENS: &str = "# More tokens. A node reads this file again when it changes.
#
# [tokens.jobs]
# role = \"worker\"    # or read, operator or admin
# secret = \"…\"
# maps = [\"jobs\"]
";

pub fn run(global: &Global, InitArgs { directory, hosts, renew }: &InitArgs) -> Result<()> {
    let mut hosts = hosts.0.iter().map(|host| host_name(host)).collect::<Result<Vec<_>>>()?;
    ensure!(!hosts.is_empty(), "--hosts lists no host");
    let given = hosts.clone();
    hosts.extend(LOOPBACK.map(str::to_owned).into_iter().filter(|it| !given.contains(it)));

    let files = if *renew { renewed(directory, &hosts)? } else { fresh(directory, &hosts)? };
    let cannot_write = || format!("cannot write in {}", directory.display());
    DirBuilder::new().recursive(true).mode(0o700).create(directory).with_context(cannot_write)?;
    for (name, text) in &files {
        // Only its owner can read such a file.
        let mut draft = NamedTempFile::new_in(directory).with_context(cannot_write)?;
        draft
            .write_all(text.as_bytes())
            .and_then(|()| draft.as_file().sync_all())
            .with_context(cannot_write)?;
        draft.persist(directory.join(name)).with_context(cannot_write)?;
    }

    let place = directory.display().to_string();
    let names: Vec<_> = files.iter().map(|(name, _)| *name).collect();
    render::show(global.json, &json!({ "directory": place, "hosts": hosts, "files": names }), |_| {
        let (place, hosts) = (plain(&place), given.join(", "));
        if *renew {
            return format!(
                "Wrote a new {CERTIFICATE} in {place}, for {hosts}. Copy it to each host; no restart is needed."
            );
        }
        format!(
            "Wrote to {place}:
  {CA}, {CA_KEY}       the authority
  {CERTIFICATE}, {KEY}   the certificate for {hosts}, valid for {CERTIFICATE_DAYS} days
  {TOKEN}                the admin token
  {TOKENS}          for more tokens, such as your workers'
  {PASSWORD}             the store's password
  {CLUSTER_SECRET}       what nodes must know to call each other

Copy all but {CA_KEY} to each host, and give every node and the CLI `--secrets-dir {place}`.
An application needs only {CA} and {PASSWORD}."
        )
    });
    Ok(())
}

/// A host as a certificate names it. A port after it is left out.
fn host_name(text: &str) -> Result<String> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(address.to_string());
    }
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let address = name.parse::<Address>().or_else(|_| format!("{name}:0").parse());
    let address = address
        .map_err(|_| anyhow!("{text:?} is not a host's name or IP address; write --hosts h1,h2,h3"))?;
    Ok(format!("{wildcard}{}", address.host))
}

fn fresh(directory: &Path, hosts: &[String]) -> Result<Vec<(&'static str, String)>> {
    let (authority_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
    let secret = || format!("{:032x}{:032x}\n", rand::random::<u128>(), rand::random::<u128>());
    let files = vec![
        (CA, authority().self_signed(&authority_key)?.pem()),
        (CA_KEY, authority_key.serialize_pem()),
        (CERTIFICATE, certificate(hosts, &key, authority_key)?),
        (KEY, key.serialize_pem()),
        (TOKEN, secret()),
        (TOKENS, NO_TOKENS.to_owned()),
        (PASSWORD, secret()),
        (CLUSTER_SECRET, secret()),
    ];
    if let Some((name, _)) = files.iter().find(|(name, _)| directory.join(name).exists()) {
        bail!(
            "{} already has {name}, and nothing was written. Choose another directory, or add --renew to replace only \
             the certificate",
            directory.display()
        );
    }
    Ok(files)
}

/// The key stays, so that a node never reads a certificate together with the wrong one.
fn renewed(directory: &Path, hosts: &[String]) -> Result<Vec<(&'static str, String)>> {
    let read = |name| {
        let file = directory.join(name);
        let key = fs::read_to_string(&file)
            .map_err(anyhow::Error::from)
            .and_then(|pem| Ok(KeyPair::from_pem(&pem)?));
        key.with_context(|| format!("--renew needs the {} that `shardwright init` wrote", file.display()))
    };
    Ok(vec![(CERTIFICATE, certificate(hosts, &read(KEY)?, read(CA_KEY)?)?)])
}

/// It begins a day ago, for hosts whose clocks are behind.
fn valid_for(days: u32, name: &str, mut params: CertificateParams) -> CertificateParams {
    params.distinguished_name.push(DnType::CommonName, name);
    let start = SystemTime::now() - DAY;
    (params.not_before, params.not_after) = (start.into(), (start + DAY * days).into());
    params
}

fn authority() -> CertificateParams {
    let mut params = valid_for(AUTHORITY_DAYS, "Shardwright authority", CertificateParams::default());
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn certificate(hosts: &[String], key: &KeyPair, authority_key: KeyPair) -> Result<String> {
    let mut params = valid_for(CERTIFICATE_DAYS, "Shardwright node", CertificateParams::new(hosts)?);
    params.use_authority_key_identifier_extension = true;
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    // The default would be the same each time that this key is certified.
    params.serial_number = Some(rand::random::<u64>().into());
    Ok(params.signed_by(key, &Issuer::new(authority(), authority_key))?.pem())
}
