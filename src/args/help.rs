//! The list of commands in `--help`, by job.

const JOBS: [(&str, &str); 7] = [
    ("Run servers", "dev init controller store"),
    ("Shard a service", "map worker proxy drill shard rule"),
    ("Change where shards go", "join leave drain update move unpin rebalance revert plan apply"),
    ("Look", "status locate query watch history diff check"),
    ("Steer hand-offs", "pause resume permit retry abandon orders ack"),
    ("Copy and restore data", "copy backup archive restore"),
    ("Maintain", "member upgrade compact reset-clock completions"),
];

pub fn grouped(command: clap::Command) -> clap::Command {
    let (heading, bold) = (command.get_styles().get_header(), command.get_styles().get_literal());
    let mut list = String::new();
    for (job, names) in JOBS {
        list += &format!("{heading}{job}:{heading:#}\n");
        for found in names.split(' ').filter_map(|name| command.find_subcommand(name)) {
            list += &format!(
                "  {bold}{:13}{bold:#}{}\n",
                found.get_name(),
                found.get_about().unwrap_or_default()
            );
        }
        list += "\n";
    }
    let options = format!("{heading}Global options:{heading:#}\n{{options}}");
    command.help_template(format!("{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}{options}"))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use itertools::Itertools;

    #[test]
    fn every_command_is_under_one_job() {
        let command = crate::args::Cli::command();
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name());
        let listed = super::JOBS.iter().flat_map(|(_, names)| names.split(' '));
        assert_eq!(listed.sorted().collect_vec(), shown.sorted().collect_vec(), "add the command to JOBS");
    }
}
