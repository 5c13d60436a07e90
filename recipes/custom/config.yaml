# Any key is allowed. train.sh finds them all, with those of --set, in the JSON file $TUNEPLANE_CONFIG.
steps: 10
