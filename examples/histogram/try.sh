#!/bin/sh
# Runs the histogram between separate processes, in an empty folder, once securefed and this package are installed.
set -e
securefed demo --write . > /dev/null
for party in north south east hub; do securefed keygen $party; done
securefed study north.pub south.pub east.pub --coordinator hub.pub --columns age,dose,bp --statistics histogram
securefed check study.json --key north.key --data north.csv
for party in north south east hub; do securefed approve study.json --key $party.key; done

mkdir exchange
for site in north south east; do
  securefed serve study.json --key $site.key --data $site.csv --folder exchange --timeout 60 &
  serving="$serving $!"
done
trap 'kill $serving' EXIT
question="histogram --param column=age --param edges=-1,0,1,2"
securefed ask $question --study study.json --key hub.key --folder exchange --timeout 60 --out deployed.csv

# The counts are blurred, and asking again gives the same ones. In one process they are exact.
securefed ask $question --study study.json --key hub.key --folder exchange --timeout 60 --out again.csv > /dev/null
cmp deployed.csv again.csv
securefed ask $question north.csv south.csv east.csv
