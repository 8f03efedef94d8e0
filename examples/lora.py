"""LoRA on a pretrained language model, to classify fault reports. After initialization, only adapters are sent.

It needs `pip install transformers peft`, and downloads the model once.
"""

import random
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import cellfed

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
# Synthetic complaints for each fault class.
COMPLAINTS_BY_FAULT = {
    "coverage": ["there is no signal", "I have one bar at most", "the phone finds no network", "reception is weak"],
    "congestion": ["downloads crawl", "video keeps buffering", "pages load slowly", "data is sluggish"],
    "handover": ["calls drop", "I get cut off mid-call", "the call breaks off", "my call disconnects"],
}
LOCATIONS_BY_REGION = {
    "city": ["in the mall", "at the station", "in my office", "near the stadium at night"],
    "country": ["on the farm", "in the valley", "by the lake", "along the old forest road"],
}

tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
random.seed(0)
torch.manual_seed(0)


def generate_reports(locations, report_count=120):
    for _ in range(report_count):
        label = random.randrange(len(COMPLAINTS_BY_FAULT))
        text = f"{random.choice(list(COMPLAINTS_BY_FAULT.values())[label])} {random.choice(locations)}"
        yield {**tokenizer(text), "labels": label}


base_model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=len(COMPLAINTS_BY_FAULT))
lora_model = get_peft_model(base_model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])).train()
collate = DataCollatorWithPadding(tokenizer)
result = cellfed.simulate(
    model=lora_model,
    data={region: list(generate_reports(locations)) for region, locations in LOCATIONS_BY_REGION.items()},
    collate=collate,
    optimizer=partial(torch.optim.AdamW, lr=3e-3),
    set={"rounds": 4, "federation.method": "fedavg", "training.iterations": 10, "training.batch_size": 16},
)
print(result)
(label,) = result.model().predict(collate([tokenizer("no reception in the cellar")]))
print(f"'no reception in the cellar' is a matter of {list(COMPLAINTS_BY_FAULT)[label]}")
