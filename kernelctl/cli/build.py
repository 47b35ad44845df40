import click

command = click.Command("build")
