// Starts the page: the chat, and the view of the server beside it.

import { startChat } from "./chat/chat.js";
import { updateModels } from "./chat/models.js";
import { showKeyForm } from "./key_form.js";
import { showHealth } from "./server/health.js";
import { startPanel } from "./server/panel.js";
import { showPipelines } from "./server/pipeline.js";
import { showPlots } from "./server/plots.js";
import { pollForever } from "./server/poll.js";

startPanel();
startChat();
pollForever((report) => {
  showHealth(report);
  showKeyForm(report);
  showPlots(report);
  showPipelines(report);
  updateModels(report);
});
