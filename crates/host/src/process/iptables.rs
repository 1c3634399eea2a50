//! `makeIPTablesUtilChains`: the chains that other components expect of a kubelet.

use std::{io, process::Stdio, time::Duration};

use tokio::process::Command;

/// Tells kube-proxy and CNI plugins whether the host uses the legacy or the nft backend.
const HINT: &str = "KUBE-IPTABLES-HINT";
const FIREWALL: &str = "KUBE-FIREWALL";
/// When this is gone, something has flushed the tables.
const CANARY: &str = "KUBE-KUBELET-CANARY";
/// kube-proxy sets `route_localnet`, which would otherwise open loopback services to the network.
const BLOCK_LOCALNET: [&str; 16] = [
    "-m",
    "comment",
    "--comment",
    "block incoming localnet connections",
    "--dst",
    "127.0.0.0/8",
    "!",
    "--src",
    "127.0.0.0/8",
    "-m",
    "conntrack",
    "!",
    "--ctstate",
    "RELATED,ESTABLISHED,DNAT",
    "-j",
    "DROP",
];

/// Makes the chains, and makes them again within a minute of a flush. It returns only if the host has no iptables.
pub async fn keep_iptables_chains() {
    tokio::join!(Iptables(&["iptables"]).keep(true), Iptables(&["ip6tables"]).keep(false));
}

/// The command's first words.
#[derive(Clone, Copy)]
struct Iptables<'a>(&'a [&'a str]);

impl Iptables<'_> {
    async fn keep(self, ipv4: bool) {
        let (mut failures, mut made) = (0_u64, false);
        loop {
            // An earlier kubelet may have left the canary and no hint. After that, a flush takes both.
            match self.restore(ipv4, if made { &[CANARY] } else { &[CANARY, HINT] }).await {
                Ok(()) => (failures, made) = (0, true),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return tracing::info!(%error, "makeIPTablesUtilChains has no effect");
                }
                Err(error) => {
                    failures += 1;
                    if failures == 1 {
                        tracing::warn!(%error, "makeIPTablesUtilChains: the chains are not in place");
                    }
                }
            }
            tokio::time::sleep(Duration::from_secs(60 * (failures + 1).min(10))).await;
        }
    }

    /// Makes the chains, unless each of `witnesses` is there.
    async fn restore(self, ipv4: bool, witnesses: &[&str]) -> io::Result<()> {
        for chain in witnesses {
            if !self.run("mangle", "-S", chain, &[]).await? {
                return self.make(ipv4).await;
            }
        }
        Ok(())
    }

    async fn make(self, ipv4: bool) -> io::Result<()> {
        if ipv4 {
            self.run("filter", "-N", FIREWALL, &[]).await?;
            self.ensure_rule("-I", "OUTPUT", &["-j", FIREWALL]).await?;
            self.ensure_rule("-I", "INPUT", &["-j", FIREWALL]).await?;
            self.ensure_rule("-A", FIREWALL, &BLOCK_LOCALNET).await?;
        }
        // The ones that are checked come last, so that an interrupted run is done again.
        for (table, chain) in [("filter", CANARY), ("mangle", HINT), ("nat", CANARY), ("mangle", CANARY)] {
            match self.run(table, "-N", chain, &[]).await {
                // A kernel may lack the table, and nothing else here needs it.
                Err(_) if table == "nat" => {}
                Err(error) => return Err(error),
                Ok(_) => {}
            }
        }
        Ok(())
    }

    async fn ensure_rule(self, action: &str, chain: &str, rule: &[&str]) -> io::Result<()> {
        if self.run("filter", "-C", chain, rule).await? || self.run("filter", action, chain, rule).await? {
            return Ok(());
        }
        Err(io::Error::other(format!("{} cannot add a rule to {chain}", self.0.join(" "))))
    }

    /// `false` is exit status 1: what was asked for is absent, or what was to be made exists.
    async fn run(self, table: &str, action: &str, chain: &str, rule: &[&str]) -> io::Result<bool> {
        let (program, leading) = self.0.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        command.args(leading).args(["-w", "5", "-t", table, action, chain]).args(rule);
        let finished = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(Duration::from_secs(60), finished).await?;
        let output = output.map_err(|error| crate::fs::failed("run", program.as_ref(), error))?;
        match output.status.code() {
            Some(code @ (0 | 1)) => Ok(code == 0),
            _ => {
                let said = String::from_utf8_lossy(&output.stderr);
                Err(io::Error::other(format!("{program} -t {table} {action} {chain}: {}", said.trim())))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keeps a line for each chain and rule in the file `$0`.
    const FAKE: &str = r#"table=$4 action=$5; shift 5
        case $action in
        -S | -C) grep -qxF "$table $*" "$0" ;;
        -N) ! grep -qxF "$table $*" "$0" && echo "$table $*" >>"$0" ;;
        *) echo "$table $*" >>"$0" ;;
        esac"#;

    #[tokio::test]
    async fn chains_are_made_once_and_again_after_a_flush() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let words = ["sh", "-c", FAKE, file.path().to_str().unwrap()];
        let restored = async || {
            Iptables(&words).restore(true, &[CANARY]).await.unwrap();
            std::fs::read_to_string(file.path()).unwrap()
        };
        let first = restored().await;
        assert_eq!(first.lines().count(), 8);
        assert!(first.contains("filter INPUT -j KUBE-FIREWALL\n") && first.contains("mangle KUBE-IPTABLES-HINT\n"));
        assert_eq!(restored().await, first);
        std::fs::write(file.path(), first.replace("mangle KUBE-KUBELET-CANARY\n", "")).unwrap();
        assert_eq!(restored().await, first);
    }
}
